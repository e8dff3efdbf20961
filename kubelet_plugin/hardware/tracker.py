"""The one place where observations from several threads meet."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from dra_driver.driver_root import DriverFiles
from dra_driver.models.inventory import Fault, Inventory
from dra_driver.nvml.findings import GpuEvent, Survey
from dra_driver.problems import Problem
from kubelet_plugin.hardware.health import HealthPolicy
from kubelet_plugin.hardware.roster import Roster

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Hardware:
    files: DriverFiles | None = None
    inventory: Inventory | None = None  # None: no usable driver, and problems[0] says why
    faults: tuple[Fault, ...] = ()
    problems: tuple[Problem, ...] = ()


class Tracker:
    """Holds its lock for pure steps only. `on_change` is called under it, so it must not wait."""

    def __init__(
        self, roster: Roster, policy: HealthPolicy, on_change: Callable[[], None], dynamic_mig: bool
    ) -> None:
        self.policy, self.dynamic_mig = policy, dynamic_mig
        self.roster = roster.model_copy(update={"ledger": roster.ledger.under(policy)})
        self.hardware: Hardware | None = None  # until the first look
        self._on_change = on_change
        self._changed = threading.Condition()

    def snapshot(self) -> tuple[Hardware | None, Roster]:
        with self._changed:
            return self.hardware, self.roster

    def wait_for_other(self, hardware: Hardware | None, timeout_seconds: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self.hardware is not hardware, timeout_seconds)

    def note_outage(self, files: DriverFiles | None, problem: Problem) -> None:
        with self._changed:
            self._become(self.roster, Hardware(files, problems=(problem,)))

    def note_survey(self, files: DriverFiles, survey: Survey) -> None:
        versions = Inventory(
            driver_version=survey.driver.driver_version or files.version,
            cuda_driver_version=survey.driver.cuda_driver_version,
        )
        with self._changed:
            roster = self.roster.surveyed(survey, self.policy, time.monotonic())
            self._become(roster, self._describe(roster, Hardware(files, versions)))

    def note_visit(self, files: DriverFiles, survey: Survey) -> None:
        """As `note_survey`, unless the driver or the numbering of its GPUs changed meanwhile."""
        with self._changed:
            now = self.hardware
            usable = now and now.inventory and now.files == files
            if usable and survey.driver.count == self.roster.count:
                self.note_survey(files, survey)

    def note_event(self, event: GpuEvent) -> None:
        log.info("a GPU raised an event", extra=event.to_json())
        with self._changed:
            roster = self.roster.struck(event, self.policy)
            self._become(roster, self.hardware and self._describe(roster, self.hardware))

    def _describe(self, roster: Roster, base: Hardware) -> Hardware:
        if base.inventory is None:
            return base
        inventory = Inventory(
            driver_version=base.inventory.driver_version,
            cuda_driver_version=base.inventory.cuda_driver_version,
            gpus=roster.gpus(self.policy),
        )
        return Hardware(base.files, inventory, roster.faults(inventory.gpus), roster.problems())

    def _become(self, roster: Roster, hardware: Hardware | None) -> None:
        if (roster, hardware) == (self.roster, self.hardware):
            return
        self.roster = roster
        if hardware != self.hardware:
            self.hardware = hardware
        self._changed.notify_all()
        self._on_change()
