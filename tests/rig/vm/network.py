"""A network namespace with no route out, for the control plane and the node's tap device."""

import ctypes
import os
from contextlib import contextmanager

from tests.rig.vm.host import run

TAP = "node0"
# guest/init.sh has the node's side of these.
HOST_ADDRESS = "192.168.77.1"
NODE_ADDRESS = "192.168.77.2"
# The API server listens on the `kubernetes` Service's own address, so no kube-proxy is needed.
SERVICE_RANGE = "10.96.0.0/24"
API_ADDRESS = "10.96.0.1"
POD_RANGE = "10.244.0.0/24"

CLONE_NEWNET = 0x40000000


@contextmanager
def private_network():
    """Move this thread, and all that it starts, into a namespace that ends with them."""
    with open("/proc/thread-self/ns/net") as original:
        _call("unshare", CLONE_NEWNET)
        try:
            for command in (
                "link set lo up",
                f"address add {API_ADDRESS}/32 dev lo",
                f"tuntap add {TAP} mode tap",
                f"address add {HOST_ADDRESS}/24 dev {TAP}",
                f"link set {TAP} up",
                f"route add {POD_RANGE} via {NODE_ADDRESS}",
            ):
                run("ip", *command.split())
            yield
        finally:
            _call("setns", original.fileno(), CLONE_NEWNET)


def _call(function, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        number = ctypes.get_errno()
        raise OSError(number, f"{function}: {os.strerror(number)}")
