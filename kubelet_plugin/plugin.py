"""Connects the plugin's parts, and owns their threads."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from prometheus_client import CollectorRegistry

from dra_driver.kube.client import KubeClient
from dra_driver.kube.errors import ApiError
from dra_driver.kube.events import EventRecorder
from dra_driver.kube.resource_api import ResourceApi
from dra_driver.metrics import serve_metrics
from dra_driver.models.gpu_node import GpuNodeStatus, PluginPod
from dra_driver.names import DRIVER_NAME
from dra_driver.node_state.cdi_files import CdiFiles
from dra_driver.node_state.mps_folders import MpsFolders
from dra_driver.node_state.records import RecordStore
from dra_driver.node_state.usage import claims_in_use
from dra_driver.problems import Problem, ProblemError
from kubelet_plugin.cdi.nodes import DeviceNodes
from kubelet_plugin.cdi.specs import SpecBuilder
from kubelet_plugin.claims.assembly import assemble
from kubelet_plugin.claims.janitor import Janitor
from kubelet_plugin.claims.machine import Machine, node_not_found
from kubelet_plugin.hardware.boot import read_boot_id
from kubelet_plugin.hardware.monitor import Hardware, HardwareMonitor
from kubelet_plugin.mps.daemons import Daemons
from kubelet_plugin.mps.notifier import Notifier
from kubelet_plugin.node.cluster import ClusterView
from kubelet_plugin.node.reporter import Reporter
from kubelet_plugin.node.status import device_plugin_problems, gpu_node_status
from kubelet_plugin.reasons import NodeReason
from kubelet_plugin.settings import Settings
from kubelet_plugin.takeover.adopter import Adopter
from kubelet_plugin.takeover.remains import Remains
from kubelet_plugin.takeover.rival import refuse_to_serve_beside_a_rival
from kubelet_plugin.telemetry.calls import CallMetrics
from kubelet_plugin.telemetry.claim_status import ClaimStatuses
from kubelet_plugin.telemetry.node import NodeCollector
from kubelet_plugin.wire.dra import DraService, explain
from kubelet_plugin.wire.health import HealthService
from kubelet_plugin.wire.registration import RegistrationService
from kubelet_plugin.wire.sockets import SocketServer
from kubelet_plugin.worker import Worker

_STOPPED = Problem(NodeReason.STOPPED, "the plugin has stopped", "start it again")
_CALL_SECONDS = 45


class Plugin:
    def __init__(self, settings: Settings, client: KubeClient) -> None:
        self._settings = settings
        self._hardware: Hardware | None = None
        self._status = GpuNodeStatus()
        self._socket_problem: Problem | None = None
        self._reporting = Worker("reporting", self._report, 10)
        self._sweeping = Worker("tidying", self._sweep, 30)
        self._events = EventRecorder(client, "gpu-dra-kubelet-plugin", settings.node_name)
        self._cluster = ClusterView(
            client,
            settings.node_name,
            settings.daemon_pod.namespace,
            on_node_change=self._reporting.wake,
            on_daemon_gone=self._sweeping.wake,
        )
        self._reporter = Reporter(client, self._events, self._cluster.gpu_node)
        self._monitor = HardwareMonitor(
            settings.driver,
            settings.health,
            settings.plugin_folder,
            self._hardware_changed,
            dynamic_mig=settings.dynamic_mig,
        )
        self._nodes = DeviceNodes(settings.driver.host_root, settings.alt_proc_devices)

        store, specs = RecordStore(settings.plugin_folder), CdiFiles(settings.cdi_root)
        folders = MpsFolders(settings.plugin_folder)
        daemons = Daemons(client, folders, settings.daemon_pod)
        remains = Remains(
            client=client,
            namespace=settings.takeover_namespace,
            plugin_folder=settings.plugin_folder,
            specs=specs,
            processes=self._monitor.processes,
        )
        self._store, self._remains = store, remains
        preparer, self._loaded = assemble(
            machine=Machine(
                name=settings.node_name,
                boot_id=read_boot_id(settings.driver.host_root),
                rules=settings.rules,
                gpus=self._monitor,
                view=self._cluster.node,
                claims_in_use=claims_in_use,
                sharing=self._cluster.sharing,
            ),
            client=client,
            store=store,
            specs=specs,
            builder=SpecBuilder(self._nodes, specs, folders, settings.cdi_hook_path),
            daemons=daemons,
            remains=remains,
        )
        self._adopter = Adopter(
            plugin_folder=settings.plugin_folder,
            preparer=preparer,
            remains=remains,
            api=ResourceApi(client),
            pods=self._cluster.all_pods,
            announce=self._reporter.announce_once,
        )
        self._janitor = Janitor(preparer, self._cluster.deployed_daemons)
        self._notifier = Notifier(store, daemons.status, self._cluster.pods, self._events)
        self._reporter.announce_once(*self._loaded.unreadable.values())
        self._claim_statuses = ClaimStatuses(client, store)
        self._registry = CollectorRegistry()
        self._registry.register(
            NodeCollector(
                node_name=settings.node_name,
                status=lambda: self._status,
                records=store.all,
                pods=self._cluster.pods,
                processes=self._monitor.processes,
                daemon_status=daemons.status,
            )
        )

        endpoint = settings.plugin_folder / "dra.sock"
        self._health = HealthService(settings.node_name, store)
        self._registration = RegistrationService(endpoint, self._reporting.wake)
        dra = DraService(preparer, self._sweeping.wake, CallMetrics(self._registry))
        handlers = [*dra.handlers(), self._health.handler()]
        # Registration has threads of its own: the kubelet allows it only a second.
        self._service = SocketServer(endpoint, handlers, threads=128)
        self._registrar = SocketServer(
            settings.registrar_folder / f"{DRIVER_NAME}-reg.sock",
            [self._registration.handler()],
            threads=2,
        )

    @property
    def serving(self) -> bool:
        return self._service.serving and self._registrar.serving

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(serve_metrics(self._settings.metrics, self._registry))
            for part in (self._events, self._cluster, self._monitor):
                part.start()
                stack.callback(part.stop)
            stack.callback(self._say_goodbye)
            stack.callback(self._service.stop, _CALL_SECONDS)
            stack.callback(self._health.close)
            stack.callback(self._registrar.stop, 1)
            listening = Worker("listening", self._listen, 2)
            notifying = Worker("notifying", self._notifier.check, 1)
            showing = Worker("showing limits", self._claim_statuses.update, 1)
            for worker in (listening, self._reporting, self._sweeping, notifying, showing):
                worker.start()
                stack.callback(worker.stop)
            yield

    def _listen(self) -> None:
        before, was_serving = self._socket_problem, self._service.serving
        try:
            if not was_serving:
                refuse_to_serve_beside_a_rival(self._settings.plugin_folder)
                self._adopter.adopt()
                self._service.ensure()
                self._sweeping.wake()
            self._registrar.ensure()  # second, since this is what makes the kubelet call
            self._socket_problem = None
        except (ProblemError, ApiError) as error:
            self._socket_problem = explain(error)
        if self._socket_problem != before or self._service.serving != was_serving:
            self._reporting.wake()

    def _hardware_changed(self, hardware: Hardware) -> None:
        before, self._hardware = self._hardware, hardware
        self._health.update(hardware)
        self._reporting.wake()
        if before is None or (before.files, before.inventory) != (
            hardware.files,
            hardware.inventory,
        ):
            self._janitor.driver_changed()
        self._sweeping.wake()

    def _sweep(self) -> float | None:
        if not self._service.serving:
            return None  # the node may still be another driver's
        soon = self._janitor.sweep()
        self._cluster.delete_failed_daemon_pods()
        return soon

    def _report(self, *more: Problem) -> None:
        hardware, node, settings = self._hardware, self._cluster.node(), self._settings
        if hardware is None or not (self._service.serving or self._socket_problem or more):
            return  # until the first look, what the last plugin wrote is the best guess
        found = (*more, *self._loaded.too_new.values(), self._socket_problem)
        blocking = tuple(filter(None, (*found, self._registration.problem)))
        if node and not settings.allow_device_plugin:
            blocking += device_plugin_problems(node)
        if self._cluster.node_is_missing:
            blocking += (node_not_found(settings.node_name).problem,)
        pod = None
        if settings.pod_name and settings.pod_uid:
            pod = PluginPod(name=settings.pod_name, uid=settings.pod_uid)
        usable = hardware.files if hardware.inventory else None
        warnings = self._nodes.problems(usable) if usable else ()
        warnings += self._remains.problems(self._store.all())
        status = gpu_node_status(hardware, blocking=blocking, warnings=warnings, pod=pod)
        self._status = status
        self._reporter.log_problems(status.problems)
        if node:
            self._reporter.report(node, status)

    def _say_goodbye(self) -> None:
        """Outside a pod, nothing else tells the controller that this node serves no claims."""
        if not self._settings.pod_name:
            with suppress(ApiError):
                self._report(_STOPPED)
