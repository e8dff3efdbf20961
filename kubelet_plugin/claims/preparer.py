"""Prepare and unprepare: read, plan, record, apply, write."""

import logging
from dataclasses import dataclass, field

from dra_driver.kube.errors import ApiError
from dra_driver.models.claims import Claim, ClaimRef
from dra_driver.models.inventory import Inventory
from dra_driver.models.prepared import Phase, PreparedClaim
from dra_driver.node_state.cdi_files import CdiFiles
from dra_driver.node_state.records import RecordStore
from dra_driver.problems import Problem, ProblemError
from kubelet_plugin.cdi.specs import SpecBuilder
from kubelet_plugin.claims.admission import Admission
from kubelet_plugin.claims.calls import Busy, Call, Locks, PreparesInFlight
from kubelet_plugin.claims.carver import Carver, is_as_carved
from kubelet_plugin.claims.effects import Effects, GpuOutOfReach
from kubelet_plugin.claims.machine import Driver, Machine
from kubelet_plugin.claims.reader import ClaimReader, still_allocated
from kubelet_plugin.claims.release import Releaser
from kubelet_plugin.claims.salvage import Salvager
from kubelet_plugin.mps.daemons import Daemons, StillStarting
from kubelet_plugin.reasons import ClaimReason

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Preparer:
    machine: Machine
    store: RecordStore
    specs: CdiFiles
    builder: SpecBuilder
    daemons: Daemons
    reader: ClaimReader
    effects: Effects
    carver: Carver
    admission: Admission
    releaser: Releaser
    salvager: Salvager
    locks: Locks
    too_new: dict[str, Problem]  # records of a later release, by claim UID
    in_flight: PreparesInFlight = field(default_factory=PreparesInFlight)

    def prepare(self, ref: ClaimRef, call: Call) -> PreparedClaim:
        with self.in_flight.track(ref.uid, call):
            driver = self.settled_driver(call)
            with self.locks.hold("claim", [ref.uid], call):
                call.check()
                return self.prepare_locked(self.reader.read(ref, call), driver, call)

    def settled_driver(self, call: Call) -> Driver:
        """The driver, once it is known who holds which of its devices."""
        for problem in self.too_new.values():
            raise ProblemError.of(problem)
        driver = self.machine.driver(call)
        self.salvager.salvage_all(driver.inventory, call)
        return driver

    def prepare_locked(self, claim: Claim, driver: Driver, call: Call) -> PreparedClaim:
        self.releaser.seen_alive(claim.ref.uid)
        usable = self._usable_record(claim, call)
        if usable and usable.adopted:
            return usable
        is_new = self.store.get(claim.ref.uid) is None
        record = usable or self.admission.admit(claim, driver, call)
        try:
            if record.reshaped_gpus or driver.inventory.is_carvable:
                self.carver.apply(record, call)
                driver = self.machine.driver(call)  # admission and carving have both looked again
                if not is_as_carved(record, driver.inventory):
                    record = self._with_new_uuids(claim, record, driver, call)
            if record.has_effects and not self.effects.are_in_force(record, call):
                self.effects.apply(record, driver, call)
                for daemon in record.daemons:
                    self.daemons.await_ready(daemon.id, call)
                driver = self.machine.driver(call)  # it may have changed during the wait
            self.write_spec(record, driver)
        except (StillStarting, Busy):
            raise
        except ProblemError:
            if is_new or record.phase is Phase.PREPARING:
                self._roll_back(record, call)
            raise
        if record.phase is not Phase.PREPARED or record != self.store.get(record.ref.uid):
            record = record.in_phase(Phase.PREPARED)
            self.store.save(record)
        return record

    def write_spec(self, record: PreparedClaim, driver: Driver) -> None:
        if record.devices:
            spec = self.builder.encode(record, driver.files, driver.inventory)
            self.specs.write_encoded(record.ref.uid, spec)

    def _with_new_uuids(
        self, claim: Claim, old: PreparedClaim, driver: Driver, call: Call
    ) -> PreparedClaim:
        record = self.admission.complete(claim, old, driver)
        # Only where a reset has wiped the instances did the old daemons ever start.
        outdated = {daemon.id for daemon in old.daemons} - {daemon.id for daemon in record.daemons}
        for daemon_id in outdated & self.daemons.folders.ids():
            self.daemons.remove(daemon_id, call)
            self.daemons.folders.remove(daemon_id)
        if record.daemons:  # otherwise the write that ends the prepare is soon enough
            self.store.save(record)
        return record

    def _usable_record(self, claim: Claim, call: Call) -> PreparedClaim | None:
        record = self.store.get(claim.ref.uid)
        if record is None:
            return None
        if record.boot_id == self.machine.boot_id and record.phase is not Phase.RELEASING:
            if still_allocated(claim, record) and not self._has_lost_its_spec(record):
                return None if record.salvaged else record
            if record.ref.uid in self.machine.claims_in_use():
                raise ProblemError(
                    ClaimReason.DEVICE_IN_USE,
                    f"the claim {claim.ref} was allocated anew while a container of its last pod "
                    "still runs",
                    "this pod starts by itself once that container has ended",
                )
        self.releaser.release(record, call)
        return None

    def _has_lost_its_spec(self, record: PreparedClaim) -> bool:
        """Ours is written again at each prepare, but an adopted one cannot be."""
        remains = self.releaser.remains
        return bool(record.adopted and remains and not remains.has_specs(record))

    def _roll_back(self, record: PreparedClaim, call: Call) -> None:
        """So that the kubelet's retry starts afresh, and meets nobody's back-off."""
        if not call.cancelled.is_set():
            try:
                self.releaser.release(record, call)
            except (ProblemError, ApiError) as error:
                log.warning(
                    "will finish undoing later: %s", error, extra={"claim": str(record.ref)}
                )

    def unprepare(self, ref: ClaimRef, call: Call) -> None:
        """Works from the record alone: the claim, and the driver, may be gone."""
        if problem := self.too_new.get(ref.uid):
            raise ProblemError.of(problem)
        self.in_flight.cancel(ref.uid)
        self._salvage_before_undoing(ref.uid, call)
        with self.locks.hold("claim", [ref.uid], call):
            if (record := self.store.get(ref.uid)) is None:
                return
            # An error would keep the pod terminating. So in these two cases the record stays, for
            # the janitor.
            if (self.too_new or self.salvager.lost) and any(d.shape for d in record.devices):
                # A claim whose record cannot be read may rely on the same daemon.
                self.store.note(record.in_phase(Phase.RELEASING))
                return
            try:
                self.releaser.release(record, call)
            except GpuOutOfReach as error:
                log.warning("will restore the GPU later: %s", error, extra={"claim": str(ref)})

    def _salvage_before_undoing(self, uid: str, call: Call) -> None:
        record = self.store.get(uid)
        if self.salvager.lost and (record is None or record.has_effects):
            inventory = self.machine.gpus.current(call.within(10).remaining_seconds).inventory
            if inventory and not self.too_new:
                self.salvager.salvage_all(inventory, call)
            else:
                # With no inventory the others would be rebuilt without their devices.
                self.salvager.salvage(uid, Inventory(), call)
