"""The real preparer, monitor and NVML child, on simulated GPUs and claims held in memory."""

import itertools
import platform
from dataclasses import replace

import pytest

from dra_driver.models.claims import ClaimRef
from dra_driver.node_state.cdi_files import CdiFiles
from dra_driver.node_state.mps_folders import MpsFolders
from dra_driver.node_state.records import RecordStore
from kubelet_plugin.cdi.nodes import DeviceNodes
from kubelet_plugin.cdi.specs import SpecBuilder
from kubelet_plugin.claims.assembly import assemble
from kubelet_plugin.claims.calls import Call
from kubelet_plugin.claims.janitor import Janitor
from kubelet_plugin.claims.machine import Machine
from kubelet_plugin.mps.daemons import Daemons
from kubelet_plugin.mps.manifests import PodSettings
from kubelet_plugin.node.view import NodeView
from kubelet_plugin.planning.facts import Rules
from tests.rig import claims
from tests.rig.faults.model.fakes import FakeApi, FakeTmpfs
from tests.rig.roots.binaries import elf
from tests.unit.hardware.conftest import PATIENCE_SECONDS, VERSION, make_node  # noqa: F401

NEVER = 3600


class Plugin:
    """By default it does not poll, so it misses what a test does to a GPU behind its back."""

    def __init__(self, node, **options):
        self.node, self.gpus, self.api = node, node.gpus, FakeApi()
        libcuda = node.root / f"usr/lib64/libcuda.so.{VERSION}"
        libcuda.write_bytes(elf(platform.machine(), "libcuda.so.1"))
        self.specs = CdiFiles(node.root / "cdi")
        self.running = set()  # the UIDs of claims that a container uses
        self._options = {"dynamic_mig": True, "poll_seconds": NEVER} | options
        self._uids = itertools.count()
        self.restart()

    def restart(self, **options):
        for monitor in self.node.monitors:
            monitor.stop()
        self.monitor = self.node.start(**self._options | options)
        self.store = RecordStore(self.node.state_folder)
        folders = MpsFolders(self.node.state_folder, FakeTmpfs())
        nodes = DeviceNodes(self.node.root, load_module=lambda name: None)
        self.preparer, _ = assemble(
            machine=Machine(
                name="node-0",
                boot_id=self.gpus.boot_id,
                rules=Rules(shm_mib=64),
                gpus=self.monitor,
                view=lambda seconds: NodeView("node-0", "node-uid"),
                claims_in_use=lambda: set(self.running),
            ),
            client=self.api,
            store=self.store,
            specs=self.specs,
            builder=SpecBuilder(nodes, self.specs, folders, None),
            daemons=Daemons(self.api, folders, PodSettings(namespace="driver", image="image")),
        )
        releaser = self.preparer.releaser
        releaser.carver = replace(releaser.carver, patience_seconds=0.2)
        self.janitor = Janitor(self.preparer, self.api.deployed)

    def allocate(self, *devices, configs=(), **fields):
        uid = f"uid-{next(self._uids)}"
        ref = ClaimRef(uid=uid, namespace="team", name=f"claim-{uid}")
        results = [claims.result(device, **fields) for device in devices]
        self.api.objects["resourceclaims"][ref.name] = {
            "metadata": ref.to_json(),
            "status": {"allocation": {"devices": {"results": results, "config": list(configs)}}},
        }
        return ref

    def prepare(self, ref):
        return self.preparer.prepare(ref, Call.lasting(PATIENCE_SECONDS))

    def run(self, *devices, **fields):
        ref = self.allocate(*devices, **fields)
        self.prepare(ref)
        return ref

    def unprepare(self, ref):
        self.preparer.unprepare(ref, Call.lasting(PATIENCE_SECONDS))

    @property
    def inventory(self):
        return self.monitor.current(PATIENCE_SECONDS).inventory

    def device_nodes(self, ref):
        edits = (device["containerEdits"] for device in self.specs.read(ref.uid)["devices"])
        return [node["path"] for each in edits for node in each["deviceNodes"]]


@pytest.fixture
def start_plugin(make_node):  # noqa: F811
    return lambda *specs, **options: Plugin(make_node(*specs), **options)
