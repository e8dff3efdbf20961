"""Short looks at the GPUs that the plugin has let go of, to see whether they are sound again."""

import logging
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from dra_driver.driver_root import DriverFiles
from dra_driver.problems import ProblemError
from kubelet_plugin.hardware.launcher import Launcher, Timing
from kubelet_plugin.hardware.roster import Roster
from kubelet_plugin.hardware.tracker import Tracker

log = logging.getLogger(__name__)


class Visitor:
    """A reset fails during a visit, so visits are brief, and grow rarer while nothing changes."""

    def __init__(
        self, host_root: Path, tracker: Tracker, timing: Timing, on_new_count: Callable[[], None]
    ) -> None:
        self._tracker, self._timing, self._on_new_count = tracker, timing, on_new_count
        self._launcher = Launcher(host_root)
        self._awaited: object = None
        self._gap_seconds = self._visited_at = 0.0

    def close(self) -> None:
        self._launcher.close()

    def step(self) -> float | None:
        """Visit if one is due, and return the seconds until the next; None if all is well."""
        hardware, roster = self._tracker.snapshot()
        unlisted = roster.looks.keys() - roster.uuids.values()
        is_missing_some = roster.released or unlisted or roster.count == 0
        if not (hardware and hardware.files and hardware.inventory and is_missing_some):
            self._awaited = None
            return None
        if (awaited := (hardware.files, roster.released, unlisted)) != self._awaited:
            self._awaited, self._visited_at = awaited, time.monotonic()
            self._gap_seconds = self._timing.poll_seconds
        if (seconds_left := self._due_at(roster) - time.monotonic()) > 0:
            return seconds_left
        self._visit(hardware.files, roster)
        self._visited_at = time.monotonic()
        self._gap_seconds = min(2 * self._gap_seconds, self._timing.longest_visit_gap_seconds)
        return self._timing.poll_seconds

    def _due_at(self, roster: Roster) -> float:
        due = self._visited_at + self._gap_seconds
        for index in roster.released & roster.uuids.keys():
            if returns_at := roster.ledger.returns_at(roster.uuids[index], self._tracker.policy):
                due = min(due, max(returns_at, self._visited_at + self._timing.poll_seconds))
        return due

    def _visit(self, files: DriverFiles, roster: Roster) -> None:
        try:
            # NVML's ordinary start, so that a GPU's return never depends on the lazy one.
            session = self._launcher.start(files, self._timing.start_seconds, lazily=False)
            with closing(session):
                if session.driver.count != roster.count:
                    self._on_new_count()
                    return
                survey = session.survey(
                    roster.released, self._timing.hang_seconds, carvable=self._tracker.dynamic_mig
                )
        except ProblemError as error:
            log.debug("a look at faulty GPUs failed: %s", error)
            return
        self._tracker.note_visit(files, survey)
