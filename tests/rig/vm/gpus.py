"""The virtual node's simulated GPUs.

Their state is on a tmpfs of the node, and is copied out and back when a test wants it. On a 9p
share, which the library would read at every call, NVML is so slow that it counts as hung.
"""

from contextlib import contextmanager

from tests.rig.gpu import SimulatedGpus

_ON_NODE = "/run/simulated-gpu"
_ON_SHARE = "/run/rig/gpus"


class NodeGpus:
    def __init__(self, machine, specs):
        self._machine = machine
        # The node loads this copy when it boots.
        self._copy = SimulatedGpus.create(machine.share / "gpus", specs)
        self._copy.write_kernel_files(machine.share / "kernel")
        self.uuids = self._copy.uuids

    def read(self):
        """A SimulatedGpus with the state of this moment."""
        self._machine.run(f"cp -r {_ON_NODE}/. {_ON_SHARE}")
        return self._copy

    @contextmanager
    def changing(self):
        """What the block does to the SimulatedGpus reaches the node when the block ends."""
        gpus = self.read()
        before = self._files()
        yield gpus
        changed = [name for name, content in self._files().items() if content != before.get(name)]
        # Whoever hears of an event must find its cause there already.
        for name in sorted(changed, key=lambda name: name == "events"):
            new = f"{_ON_NODE}/{name}.new"
            self._machine.run(f"cp {_ON_SHARE}/{name} {new}; mv {new} {_ON_NODE}/{name}")

    def _files(self):
        folder = self._copy.folder
        paths = (path for path in folder.rglob("*") if path.is_file())
        return {str(path.relative_to(folder)): path.read_bytes() for path in paths}
