"""Following the driver, and the GPUs in service, through one long-lived NVML child."""

import threading
from dataclasses import dataclass

from dra_driver.driver_root import DriverFiles, DriverLocation, locate_driver
from dra_driver.nvml.session import NvmlSession
from dra_driver.problems import ProblemError
from kubelet_plugin.hardware.launcher import Launcher, Timing
from kubelet_plugin.hardware.tracker import Tracker

_DRAIN_SECONDS = 1.0


@dataclass(frozen=True)
class Watch:
    session: NvmlSession
    skipped: frozenset[int]  # indices that this session has never opened

    @property
    def indices(self) -> list[int]:
        return [i for i in range(self.session.driver.count) if i not in self.skipped]


class Watcher:
    """`step` is for one thread; the rest is for any."""

    def __init__(self, location: DriverLocation, tracker: Tracker, timing: Timing) -> None:
        self.watch: Watch | None = None
        self._location, self._tracker, self._timing = location, tracker, timing
        on_event = tracker.note_event if tracker.policy.enabled else None
        self._launcher = Launcher(location.host_root, on_event)
        self._renewal_asked = threading.Event()
        self._closed = False

    def ask_renewal(self) -> None:
        self._renewal_asked.set()

    def close(self) -> None:
        self._closed = True
        self._launcher.close()

    def step(self) -> float:
        """Look once, and return the seconds until the next look."""
        if self.watch and not self.watch.session.files.is_current():
            self._drop()
        if self.watch and not self._is_outdated(self.watch):
            try:
                self._survey(self.watch)
                return self._timing.poll_seconds
            except ProblemError:
                # Only a new child can tell a crash from a driver that is gone.
                self._drop()
        files = None
        try:
            files = locate_driver(self._location)
            self._renew(files)
        except ProblemError as error:
            self._drop()
            if not self._closed:
                self._tracker.note_outage(files, error.problem)
            # Starting a child costs far more than looking for files.
            return self._timing.poll_seconds * (2 if files else 1)
        return self._timing.poll_seconds

    def _is_outdated(self, watch: Watch) -> bool:
        return self._renewal_asked.is_set() or watch.skipped != self._tracker.roster.released

    def _renew(self, files: DriverFiles) -> None:
        """NVML cannot close one GPU, so letting go of it takes a new child."""
        self._renewal_asked.clear()
        roster = self._tracker.roster
        skipped = roster.released
        session = self._launcher.start(files, self._timing.start_seconds, lazily=bool(skipped))
        if skipped and session.driver.count != roster.count:
            # The indices have shifted, so every GPU must be opened once to learn which it is.
            session.close()
            skipped = frozenset()
            session = self._launcher.start(files, self._timing.start_seconds, lazily=False)
        old, self.watch = self.watch, Watch(session, skipped)
        try:
            self._survey(self.watch)
        finally:
            # Not before the new child listens: one GPU's fault often comes with its neighbours'.
            if old:
                old.session.drain_events(_DRAIN_SECONDS)
                old.session.close()

    def _survey(self, watch: Watch) -> None:
        survey = watch.session.survey(
            watch.indices, self._timing.hang_seconds, carvable=self._tracker.dynamic_mig
        )
        self._tracker.note_survey(watch.session.files, survey)

    def _drop(self) -> None:
        watch, self.watch = self.watch, None
        if watch:
            watch.session.close()
