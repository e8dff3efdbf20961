"""Changing a GPU's MIG mode and instances."""

from dra_driver.driver_root import DriverFiles
from dra_driver.models.partitions import Slot
from dra_driver.nvml import codes
from dra_driver.nvml.process import NvmlCallError
from dra_driver.problems import ProblemError
from kubelet_plugin.hardware.access import Access
from kubelet_plugin.hardware.controls import refusal
from kubelet_plugin.hardware.reasons import HardwareReason

_FIND_IT = "find it on the node with nvidia-smi, or with fuser -v /dev/nvidia*, and end it"


class Carving:
    """Each change is safe to repeat, and is in the inventory when it returns."""

    def __init__(self, access: Access) -> None:
        self._access = access

    def look_again(self, files: DriverFiles, uuid: str) -> None:
        try:
            self._access.look_again(files, uuid)
        except NvmlCallError as error:
            raise refusal(f"read the MIG devices of {uuid}", error.code, error.text) from error

    def create(self, files: DriverFiles, uuid: str, slot: Slot) -> None:
        action = f"create {_describe(slot, uuid)}"
        self._change(files, uuid, action, "create_instance", slot=slot.model_dump())

    def destroy(self, files: DriverFiles, uuid: str, slot: Slot) -> None:
        action = f"destroy {_describe(slot, uuid)}"
        self._change(files, uuid, action, "destroy_instance", slot=slot.model_dump())

    def set_mode(self, files: DriverFiles, uuid: str, enabled: bool) -> None:
        action = f"turn MIG mode {'on' if enabled else 'off'} for {uuid}"
        self._change(files, uuid, action, "set_mig_mode", enabled=enabled)

    def _change(
        self, files: DriverFiles, uuid: str, action: str, operation: str, **arguments: object
    ) -> None:
        try:
            self._access.call(files, uuid, operation, **arguments)
        except NvmlCallError as error:
            raise _mig_refusal(action, error) from error
        self.look_again(files, uuid)


def _describe(slot: Slot, uuid: str) -> str:
    return f"the MIG instance of profile {slot.profile_id} at memory slice {slot.start} of {uuid}"


def _mig_refusal(action: str, error: NvmlCallError) -> ProblemError:
    if error.code == codes.IN_USE:
        return ProblemError(
            HardwareReason.GPU_BUSY,
            f"cannot {action}: a process is using it",
            f"the plugin tries again by itself; if this lasts, {_FIND_IT}",
        )
    if error.code in (codes.INSUFFICIENT_RESOURCES, codes.INVALID_ARGUMENT, codes.NOT_SUPPORTED):
        return ProblemError(
            HardwareReason.MIG_CHANGE_REFUSED,
            f"cannot {action}: {error.text}",
            "see with nvidia-smi mig -lgi whether another tool has changed this GPU's MIG set-up, "
            "and create the pod again",
        )
    return refusal(action, error.code, error.text)
