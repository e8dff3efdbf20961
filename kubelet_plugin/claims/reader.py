"""Reading a claim, where only the API server's own word counts as "gone"."""

import re

from dra_driver.kube.resource_api import ResourceApi
from dra_driver.models.claims import Claim, ClaimRef
from dra_driver.models.config_parsing import quoted
from dra_driver.models.prepared import PreparedClaim
from dra_driver.problems import ProblemError
from kubelet_plugin.claims.calls import Call
from kubelet_plugin.reasons import ClaimReason

# With a daemon's suffix, a UID must still fit a label.
_UID = re.compile(r"[a-z0-9]([a-z0-9-]{0,46}[a-z0-9])?")
_NAME = re.compile(r"[a-z0-9][a-z0-9.-]{0,252}")


def is_uid(text: str) -> bool:
    return _UID.fullmatch(text) is not None


def is_well_formed(ref: ClaimRef) -> bool:
    """These three become parts of paths, of object names and of an env var."""
    return is_uid(ref.uid) and all(_NAME.fullmatch(name) for name in (ref.namespace, ref.name))


def still_allocated(claim: Claim, record: PreparedClaim) -> bool:
    """A claim keeps its UID when it is deallocated, and allocated again to other devices."""
    if record.salvaged:
        names = {device.allocation.device for device in record.devices}
        return claim.allocated and names <= {device.device for device in claim.devices}
    return set(claim.devices) == {device.allocation for device in record.devices}


class ClaimReader:
    def __init__(self, api: ResourceApi) -> None:
        self._api = api

    def find(self, ref: ClaimRef, call: Call) -> Claim | None:
        """None also if the name now belongs to another claim."""
        if not is_well_formed(ref):
            return None
        found = self._api.find_claim(ref.namespace, ref.name, call.deadline)
        return Claim.from_api(found) if found and found["metadata"]["uid"] == ref.uid else None

    def read(self, ref: ClaimRef, call: Call) -> Claim:
        claim = self.find(ref, call)
        if claim is None:
            raise ProblemError(
                ClaimReason.CLAIM_GONE,
                f"there is no claim {quoted(str(ref))} with the UID {quoted(ref.uid)}: "
                "it was deleted, or made again under the same name",
                "create the pod again",
            )
        if not claim.allocated:
            raise ProblemError(
                ClaimReason.NOT_ALLOCATED,
                f"the claim {ref} has not been allocated",
                "let the scheduler place the pod: use a nodeSelector, not nodeName",
            )
        return claim

    def owner_of(self, record: PreparedClaim, call: Call) -> Claim | None:
        """The claim, if it still holds what the record says."""
        claim = self.find(record.ref, call)
        return claim if claim and still_allocated(claim, record) else None
