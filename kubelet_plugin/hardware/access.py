"""Reaching one GPU: through the watcher's NVML child, or through one started for the call."""

from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, TypeVar

from dra_driver.driver_root import DriverFiles
from dra_driver.nvml import codes
from dra_driver.nvml.findings import Failure, Look
from dra_driver.nvml.process import ChildGoneError, NvmlCallError
from dra_driver.nvml.session import NvmlSession, silence
from dra_driver.problems import ProblemError
from kubelet_plugin.hardware.launcher import Launcher, Timing
from kubelet_plugin.hardware.tracker import Tracker
from kubelet_plugin.hardware.watcher import Watcher

T = TypeVar("T")


class Access:
    """Takes no lock, so a call that hangs holds up no other. A refusal is an NvmlCallError."""

    def __init__(
        self,
        host_root: Path,
        tracker: Tracker,
        watcher: Watcher,
        timing: Timing,
        on_hang: Callable[[], None],
    ) -> None:
        self._tracker, self._watcher = tracker, watcher
        self._timing, self._on_hang = timing, on_hang
        self._launcher = Launcher(host_root)

    def close(self) -> None:
        self._launcher.close()

    def call(self, files: DriverFiles, uuid: str, operation: str, **arguments: object) -> Any:
        def ask(session: NvmlSession, index: int) -> Any:
            future = session.child.request(operation, index=index, uuid=uuid, **arguments)
            try:
                return future.result(self._timing.hang_seconds)
            except TimeoutError:
                # Left alive, the call might still take effect, after its claim has been undone.
                session.close()
                self._on_hang()
                raise NvmlCallError(codes.HUNG, silence(self._timing.hang_seconds)) from None

        return self._with_session(files, uuid, ask)

    def look_again(self, files: DriverFiles, uuid: str) -> None:
        """Brings the tracker up to date on this GPU."""

        def look(session: NvmlSession, index: int) -> None:
            try:
                survey = session.survey(
                    [index], self._timing.hang_seconds, carvable=self._tracker.dynamic_mig
                )
            except ProblemError as error:
                raise ChildGoneError(error.problem.message) from error
            if isinstance(result := survey.results[index], Failure):
                raise NvmlCallError(result.code, result.text)
            self._tracker.note_visit(files, survey)

        self._with_session(files, uuid, look)

    def _with_session(
        self, files: DriverFiles, uuid: str, action: Callable[[NvmlSession, int], T]
    ) -> T:
        roster, watch = self._tracker.roster, self._watcher.watch
        index = roster.index_of(uuid)
        is_current = watch and watch.session.driver.count == roster.count
        if watch and is_current and index is not None and index in watch.indices:
            # Each call can be repeated, should the watcher replace its child just now.
            with suppress(ChildGoneError):
                return action(watch.session, index)
        with closing(self._launcher.start(files, self._timing.hang_seconds, lazily=True)) as own:
            if own.driver.count != roster.count:
                index = self._find(own, uuid)
            if index is None:
                raise NvmlCallError(codes.GPU_IS_LOST, "the driver does not list this GPU")
            try:
                return action(own, index)
            except ChildGoneError as error:
                raise NvmlCallError(codes.UNKNOWN, f"NVML failed: {error}") from error

    def _find(self, session: NvmlSession, uuid: str) -> int | None:
        """For the moment after a GPU has come or gone, when the roster's indices are stale."""
        survey = session.survey(range(session.driver.count), self._timing.hang_seconds)
        for index, result in survey.results.items():
            if isinstance(result, Look) and result.gpu.uuid == uuid:
                return index
        return None
