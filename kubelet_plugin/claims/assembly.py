"""Loads the node's state, and puts a Preparer together."""

from dra_driver.kube.client import KubeClient
from dra_driver.kube.resource_api import ResourceApi
from dra_driver.node_state.cdi_files import CdiFiles
from dra_driver.node_state.records import Loaded, RecordStore
from kubelet_plugin.cdi.specs import SpecBuilder
from kubelet_plugin.claims.admission import Admission
from kubelet_plugin.claims.calls import Locks
from kubelet_plugin.claims.carver import Carver
from kubelet_plugin.claims.effects import Effects
from kubelet_plugin.claims.machine import Machine
from kubelet_plugin.claims.preparer import Preparer
from kubelet_plugin.claims.reader import ClaimReader
from kubelet_plugin.claims.release import AdoptedRemains, Releaser
from kubelet_plugin.claims.salvage import Salvager
from kubelet_plugin.mps.daemons import Daemons


def assemble(
    *,
    machine: Machine,
    client: KubeClient,
    store: RecordStore,
    specs: CdiFiles,
    builder: SpecBuilder,
    daemons: Daemons,
    remains: AdoptedRemains | None = None,
) -> tuple[Preparer, Loaded]:
    loaded = store.load()
    known = {record.ref.uid for record in store.all()} | loaded.too_new.keys()
    lost = (specs.uids() | loaded.unreadable.keys()) - known
    locks, reader = Locks(), ClaimReader(ResourceApi(client))
    effects = Effects(machine, store, daemons, builder, locks)
    carver = Carver(machine=machine, store=store, locks=locks)
    machine.gpus.track_carved(carver.carved)
    releaser = Releaser(
        machine=machine, store=store, effects=effects, carver=carver, specs=specs, remains=remains
    )
    admission = Admission(
        machine=machine, store=store, reader=reader, releaser=releaser, builder=builder, locks=locks
    )
    salvager = Salvager(
        machine=machine, store=store, specs=specs, daemons=daemons, locks=locks, lost=lost
    )
    preparer = Preparer(
        machine=machine,
        store=store,
        specs=specs,
        builder=builder,
        daemons=daemons,
        reader=reader,
        effects=effects,
        carver=carver,
        admission=admission,
        releaser=releaser,
        salvager=salvager,
        locks=locks,
        too_new=loaded.too_new,
    )
    return preparer, loaded
