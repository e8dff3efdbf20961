"""The one place where observations from several threads meet."""

import logging
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

from dra_driver.driver_root import DriverFiles
from dra_driver.models.inventory import Fault, Gpu, Inventory
from dra_driver.models.partitions import Slot
from dra_driver.nvml.findings import GpuEvent, Look, Survey
from dra_driver.problems import Problem
from kubelet_plugin.hardware.health import HealthPolicy
from kubelet_plugin.hardware.roster import Roster

log = logging.getLogger(__name__)

# The GPU instances that claims own, each with its GPU's UUID.
Carved = Collection[tuple[str, Slot]]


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
        self.carved: Callable[[], Carved] = frozenset
        self._asked_at: dict[str, float] = {}  # when each GPU's newest look was asked for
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
            roster = self.roster.surveyed(self._news(survey), self.policy, time.monotonic())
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

    def _news(self, survey: Survey) -> Survey:
        """A slow survey must not bring back a MIG device that a later look has seen go."""
        results = dict(survey.results)
        for index, result in survey.results.items():
            if isinstance(result, Look):
                if survey.asked_at < self._asked_at.get(result.gpu.uuid, 0.0):
                    if self.roster.uuids.get(index) == result.gpu.uuid:
                        results[index] = self.roster.looks[result.gpu.uuid]
                else:
                    self._asked_at[result.gpu.uuid] = survey.asked_at
        return survey._replace(results=results)

    def _describe(self, roster: Roster, base: Hardware) -> Hardware:
        if base.inventory is None:
            return base
        carved = self.carved()
        inventory = Inventory(
            driver_version=base.inventory.driver_version,
            cuda_driver_version=base.inventory.cuda_driver_version,
            gpus=tuple(_with_owners(gpu, carved) for gpu in roster.gpus(self.policy)),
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


def _with_owners(gpu: Gpu, carved: Carved) -> Gpu:
    ours = {slot for uuid, slot in carved if uuid == gpu.uuid}
    if not ours:
        return gpu
    mig_devices = tuple(
        mig.model_copy(update={"carved": True}) if mig.slot in ours else mig
        for mig in gpu.mig_devices
    )
    if partitioning := gpu.partitioning:
        foreign = tuple(slot for slot in partitioning.foreign if slot not in ours)
        partitioning = partitioning.model_copy(update={"foreign": foreign})
    return gpu.model_copy(update={"mig_devices": mig_devices, "partitioning": partitioning})
