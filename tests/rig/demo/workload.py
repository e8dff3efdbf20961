"""The demo's last steps: apply the manifest, look inside its containers, and delete it."""

from dra_driver.names import COMPONENT_LABEL, MPS_COMPONENT
from tests.rig.cluster.api import ApiError
from tests.rig.cluster.waiting import wait_for
from tests.rig.cluster.workloads import ask_mps
from tests.rig.demo.console import DemoError, say, step, table
from tests.rig.demo.progress import Progress

_POD_COUNT_FIELDS = {
    "Pod": None,
    "DaemonSet": None,
    "Deployment": "replicas",
    "ReplicaSet": "replicas",
    "StatefulSet": "replicas",
    "Job": "parallelism",
}
_TIME_SLICES = ("Default", "Short", "Medium", "Long")


class Workload:
    def __init__(self, cluster, node):
        self._cluster, self._node, self._api = cluster, node, cluster.api
        self._created = []
        self._shown = set()
        self._earlier_owners = {
            each["metadata"]["uid"]
            for resource in ("replicasets", "daemonsets")
            for each in self._api.list(resource)
        }

    def apply(self, options):
        step(f"Apply {options.scenario}")
        for manifest in sorted(options.manifests, key=lambda each: each["kind"] != "Namespace"):
            meta = manifest["metadata"]
            name = f"{manifest['kind'].lower()}/{meta.get('name') or meta.get('generateName')}"
            try:
                self._create(manifest)
            except ApiError as error:
                raise DemoError(f"the API server refused {name}: {error}") from error
            say(f"{name} created")

    def wait(self):
        if not (wanted := sum(map(_pod_count, self._created))):
            say("the manifest makes no pod, so no claim is allocated or prepared")
            return
        step("The scheduler allocates devices, and the plugin prepares them")
        progress = Progress(self._cluster, self._pods)

        def have_started():
            self._show_news()
            progress.check()
            phases = [pod["status"]["phase"] for pod in progress.pods]
            return len(phases) >= wanted and "Pending" not in phases

        wait_for(have_started, f"{wanted} pod(s) to start", 180)
        self._show_news()
        for pod in progress.pods:
            say(f"pod {_name(pod)} is {pod['status']['phase']} on {pod['spec']['nodeName']}")
        for index in range(len(self._node.gpus.uuids)):
            if self._node.gpus.compute_mode(index):
                say(f"GPU {index} is in exclusive compute mode, so no client can bypass MPS")
            if level := self._node.gpus.time_slice(index):
                say(f"GPU {index} has the time slice {_TIME_SLICES[level]}")
        self._look_inside(progress)

    def delete(self):
        step("Delete the workload")
        for each in reversed(self._created):
            if each["kind"] != "Namespace":
                meta = each["metadata"]
                self._api.delete(each["kind"], meta["name"], meta.get("namespace"))

        def remaining():
            pods = self._pods()
            for meta in (pod["metadata"] for pod in pods):
                if meta.get("deletionGracePeriodSeconds", 0) > 2:
                    self._api.delete("pods", meta["name"], meta["namespace"], gracePeriodSeconds=2)
            found = [f"pod {_name(pod)}" for pod in (*pods, *self._daemon_pods())]
            found += [f"claim {_name(claim)}" for claim in self._api.list("resourceclaims")]
            return found + self._node.leftovers()

        wait_for(lambda: not remaining(), lambda: f"these to go: {', '.join(remaining())}")
        say("nothing is left in the cluster: no pod, claim or MPS Deployment")
        say("nothing is left on the node: no daemon, CDI spec, record, mount or GPU setting")

    def _create(self, manifest):
        meta = manifest["metadata"]
        # An object that was saved from another cluster carries that cluster's marks.
        for key in ("resourceVersion", "uid", "creationTimestamp"):
            meta.pop(key, None)
        meta["namespace"] = namespace = meta.get("namespace") or "default"
        if not self._api.get("namespaces", namespace):
            say(f"namespace/{namespace} created, as the manifest uses it")
        self._cluster.plane.create_namespace(namespace)
        try:
            self._created.append(self._api.create(manifest))
        except ApiError as error:
            if error.status != 409:
                raise
            self._api.patch(manifest["kind"], meta["name"], manifest, namespace)

    def _pods(self):
        return [
            pod
            for pod in self._api.list("pods", labels=f"{COMPONENT_LABEL}!={MPS_COMPONENT}")
            if not any(
                owner["uid"] in self._earlier_owners
                for owner in pod["metadata"].get("ownerReferences", ())
            )
        ]

    def _daemon_pods(self):
        return self._api.list("pods", labels=f"{COMPONENT_LABEL}={MPS_COMPONENT}")

    def _show_news(self):
        news = [
            f"claim {_name(claim)}: request {each['request']} gets {each['device']} "
            f"of {each['pool']}"
            for claim in self._api.list("resourceclaims")
            for each in claim["status"].get("allocation", {}).get("devices", {}).get("results", ())
        ]
        news += [
            f"MPS daemon: pod {_name(pod)} is Running on {pod['spec']['nodeName']}"
            for pod in self._daemon_pods()
            if pod["status"]["phase"] == "Running"
        ]
        for line in news:
            if line not in self._shown:
                self._shown.add(line)
                say(line)

    def _look_inside(self, progress):
        step("Look inside the containers")
        specs = [each for pod in progress.pods for each in pod["spec"]["containers"]]
        images = ", ".join(sorted({each["image"] for each in specs}))
        say(f"no image is pulled: in place of {images}, containers run on this machine's files")
        for pod in progress.pods:
            name, namespace = pod["metadata"]["name"], pod["metadata"]["namespace"]
            for spec in pod["spec"]["containers"]:
                say(f"pod {_name(pod)}, container {spec['name']}")
                self._look_at(self._cluster.slot(name, spec["name"], namespace))
            for warning in self._cluster.warnings(name, namespace):
                if not warning.startswith(("FailedScheduling", "FailedPrepare")):
                    say(f"warning for pod {_name(pod)}: {warning}")
        progress.check(ignored=("FailedScheduling", "FailedCreate", "FailedResourceClaimCreation"))

    def _look_at(self, slot):
        if "command" not in slot.spec:
            say("it names no command, so `sleep` stands in for the image's own", 2)
        if not slot.spec["resources"].get("claims"):
            say("it has no claim", 2)
        elif container := slot.running:
            try:
                _show_gpus(container)
            except DemoError:
                if container.processes():
                    raise
        if log := slot.log_file.read_text(errors="replace").splitlines()[-10:]:
            say("its output:", 2)
            say("\n".join(log), 3)
        if not (slot.running and slot.running.processes()):
            ended = wait_for(lambda: slot.ended, "the container's exit status")
            say(f"it exited with status {ended['exitCode']}", 2)
            if ended["exitCode"]:
                raise DemoError(f"container {slot.name} failed; its output is above")


def _show_gpus(container):
    listing = container.exec(["nvidia-smi", "-L"])
    if listing.returncode:
        raise DemoError(f"nvidia-smi -L failed in the container: {listing.stdout}{listing.stderr}")
    say(f"$ nvidia-smi -L\n{listing.stdout}", 2)
    if "CUDA_MPS_PIPE_DIRECTORY" not in container.sandbox.env:
        return
    threads = "get_default_active_thread_percentage"
    count = listing.stdout.count("UUID: MIG-") or listing.stdout.count("UUID: GPU-")
    try:
        rows = [(threads, f"{float(ask_mps(container, threads)):g} %")]
        for command in (f"get_default_device_pinned_mem_limit {each}" for each in range(count)):
            # With no limit the answer is empty, like that of a dropped session: so ask for both.
            answers = ask_mps(container, f"{threads}\n{command}").splitlines()
            rows.append((command, answers[1] if answers[1:] else "no limit"))
    except TimeoutError as error:
        raise DemoError(f"the MPS daemon did not answer in the container: {error}") from error
    say("$ nvidia-cuda-mps-control", 2)
    table(rows, 2)


def _pod_count(created):
    if created["kind"] not in _POD_COUNT_FIELDS:
        return 0
    spec = created["spec"]
    count = spec.get(_POD_COUNT_FIELDS[created["kind"]], 1)
    return min(count, spec.get("completions", count))


def _name(each):
    meta = each["metadata"]
    return f"{meta['namespace']}/{meta['name']}".removeprefix("default/")
