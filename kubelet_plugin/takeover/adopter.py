"""Adopts the claims in NVIDIA's checkpoint, each once. Its file is never changed."""

import json
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from dra_driver.kube.resource_api import ResourceApi
from dra_driver.models.claims import ClaimRef
from dra_driver.models.inventory import Inventory
from dra_driver.node_state.files import replace_file
from dra_driver.nvml.modes import ComputeMode
from dra_driver.problems import Problem, ProblemError
from kubelet_plugin.claims.calls import Call
from kubelet_plugin.claims.preparer import Preparer
from kubelet_plugin.claims.reader import is_uid
from kubelet_plugin.node.pods import PodView
from kubelet_plugin.takeover.checkpoint import Checkpoint, TheirClaim, parse_checkpoint
from kubelet_plugin.takeover.reasons import TakeoverReason
from kubelet_plugin.takeover.records import as_record
from kubelet_plugin.takeover.remains import Remains

log = logging.getLogger(__name__)
_LEDGER_VERSION = 1
_SECONDS = 30.0


@dataclass(frozen=True, kw_only=True)
class Adopter:
    plugin_folder: Path
    preparer: Preparer
    remains: Remains
    api: ResourceApi
    pods: Callable[[float], Iterable[PodView]]  # raises unless all are known within the seconds
    announce: Callable[[Problem], None]

    def adopt(self) -> None:
        """Must succeed before any claim is prepared. With nothing new it only reads two files."""
        checkpoint = self._read_checkpoint()
        if checkpoint is None:
            return
        store, lost, done = self.preparer.store, self.preparer.salvager.lost, self._read_ledger()
        new = [
            claim
            for claim in checkpoint.claims
            if is_uid(claim.uid) and not store.get(claim.uid)
            # The checkpoint is also the one source from which a lost record of it can be rebuilt.
            if claim.fingerprint not in (done or ())
            or (claim.uid in lost and not self.preparer.specs.path(claim.uid).exists())
        ]
        if new or done is None:
            self._adopt(new, checkpoint, Call.lasting(_SECONDS))
        if (fingerprints := {claim.fingerprint for claim in checkpoint.claims}) != done:
            ledger = {"version": _LEDGER_VERSION, "adopted": sorted(fingerprints)}
            replace_file(self._ledger, json.dumps(ledger).encode(), durable=True)

    def _adopt(self, claims: list[TheirClaim], checkpoint: Checkpoint, call: Call) -> None:
        machine, store = self.preparer.machine, self.preparer.store
        if not checkpoint.checksum_matches:
            self.announce(self._damaged("its checksum does not match", "was adopted as it is"))
        if any(claim.has_mig for claim in claims):
            inventory = machine.driver(call).inventory  # which alone tells a MIG device's GPU
        else:
            inventory = machine.gpus.current(call.remaining_seconds).inventory or Inventory()
        names = self._names(call) if claims else {}
        for claim in claims:
            ref = names.get(claim.uid) or ClaimRef(uid=claim.uid, namespace="", name="")
            daemon_ids = self.remains.daemon_ids(claim)
            record = as_record(claim, ref, checkpoint.boot_id or "", daemon_ids, inventory)
            # A reboot empties the folder of specs, which tells where the file does not.
            if not record.boot_id and self.remains.has_specs(record):
                record = record.model_copy(update={"boot_id": machine.boot_id})
            store.save(record)
            self.preparer.salvager.lost.discard(claim.uid)
            log.info("adopted from NVIDIA's driver", extra={"claim": str(ref), "uid": ref.uid})
        if not self.preparer.salvager.lost:
            self._free_idle_gpus(inventory)

    def _names(self, call: Call) -> dict[str, ClaimRef]:
        """The checkpoint has only UIDs, so the claims are found through this node's pods."""
        used = {
            (pod.subject.namespace or "", use.claim_name)
            for pod in self.pods(call.remaining_seconds)
            for container in pod.containers
            for use in container.uses
        }
        found = (self.api.find_claim(namespace, name, call.deadline) for namespace, name in used)
        refs = (ClaimRef.model_validate(claim["metadata"]) for claim in found if claim)
        return {ref.uid: ref for ref in refs}

    def _free_idle_gpus(self, inventory: Inventory) -> None:
        """Some releases leave a GPU in exclusive mode after an MPS claim."""
        gpus = self.preparer.machine.gpus
        held = {uuid for record in self.preparer.store.all() for uuid in record.held_gpus}
        for uuid in (gpu.uuid for gpu in inventory.gpus if gpu.uuid not in held):
            try:
                if gpus.compute_mode(uuid) is ComputeMode.EXCLUSIVE_PROCESS:
                    gpus.set_compute_mode(uuid, ComputeMode.DEFAULT)
            except ProblemError as error:
                log.warning("cannot reset the compute mode of %s: %s", uuid, error)

    @property
    def _ledger(self) -> Path:
        return self.plugin_folder / "adopted.json"

    def _read_ledger(self) -> set[str] | None:
        """If it is lost, a claim that has ended is adopted again, and is found to be gone."""
        try:
            return set(json.loads(self._ledger.read_bytes())["adopted"])
        except (OSError, ValueError, LookupError, TypeError):
            return None

    def _read_checkpoint(self) -> Checkpoint | None:
        try:
            return parse_checkpoint((self.plugin_folder / "checkpoint.json").read_bytes())
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            self.announce(self._damaged(str(error).splitlines()[0], "nothing was adopted"))
            return None

    def _damaged(self, why: str, outcome: str) -> Problem:
        return Problem(
            TakeoverReason.CHECKPOINT_DAMAGED,
            f"{self.plugin_folder}/checkpoint.json is damaged ({why}), and {outcome}",
            "once the pods that NVIDIA's driver started have ended, delete that file, and any "
            "mps-control-daemon Deployment of this node in that driver's namespace",
        )
