"""Whether NVIDIA's plugin is serving. Its socket is in our folder, and may have our name."""

import socket
from pathlib import Path

from dra_driver.problems import ProblemError
from kubelet_plugin.takeover.reasons import TakeoverReason


def refuse_to_serve_beside_a_rival(plugin_folder: Path) -> None:
    """Call it only while our own socket is not there."""
    for path in sorted(plugin_folder.glob("dra*.sock")):
        if _is_listening(path):
            raise ProblemError(
                TakeoverReason.STILL_SERVING,
                f"another plugin, most likely NVIDIA's DRA driver, is serving on {path}",
                "take this node out of that DaemonSet, by its nodeSelector or with "
                "resources.gpus.enabled=false; this plugin then takes over by itself",
            )


def _is_listening(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(str(path))
        except BlockingIOError:
            return True  # its queue is full
        except OSError:
            return False
    return True
