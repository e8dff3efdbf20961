"""Nodes of eight GPUs as the controller sees them: a Node, the plugin's pod and a GpuNode."""

import hashlib
import json
import uuid
from concurrent.futures import ThreadPoolExecutor

from dra_driver.models.gpu_node import PluginPod
from tests.bench.site import PLUGIN_ACCOUNT
from tests.rig.cluster.cluster import DRIVER_NAMESPACE
from tests.unit.controller.hardware import a100, status_of

_CONDITIONS = ("MemoryPressure", "DiskPressure", "PIDPressure", "NetworkUnavailable", "Ready")


class Fleet:
    def __init__(self, site):
        self._api = site.api
        self.uids = {}  # of the Nodes, by name
        self._pod = self._api.get("daemonsets", PLUGIN_ACCOUNT, DRIVER_NAMESPACE)["spec"][
            "template"
        ]
        # Its quota would need a controller manager.
        self._pod["spec"].pop("priorityClassName", None)

    def grow_to(self, size):
        names = [f"node-{number:06}" for number in range(len(self.uids), size)]
        with ThreadPoolExecutor(4) as pool:
            self.uids.update(zip(names, pool.map(self._add, names), strict=True))

    def slice_count(self):
        page = self._api.request("GET", self._api.path("resourceslices"), query={"limit": 1})
        return len(page["items"]) + page["metadata"].get("remainingItemCount", 0)

    def slices_of(self, name):
        return self._api.list("resourceslices", fields=f"spec.nodeName={name}")

    def delete_slices(self, names):
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda name: self._api.delete("resourceslices", name), names))

    def copy_slice(self, model, name):
        """For the node `name`, what the controller made of another node."""
        owner = model["metadata"]["ownerReferences"][0]
        metadata = {
            key: value
            for key, value in model["metadata"].items()
            if key in ("name", "labels", "annotations", "ownerReferences")
        }
        kind = {"apiVersion": self._api.api_version("resourceslices"), "kind": "ResourceSlice"}
        text = json.dumps(kind | {"metadata": metadata, "spec": model["spec"]})
        return json.loads(text.replace(owner["name"], name).replace(owner["uid"], self.uids[name]))

    def set_faulty(self, name, is_faulty):
        fault = {"uuid": _gpu_uuid(name, 0), "kind": "xid", "value": "79", "message": "XID 79"}
        self._api.patch("gpunodes", name, {"status": {"faults": [fault] if is_faulty else []}})

    def _add(self, name):
        uid = self._api.create(_node(name))["metadata"]["uid"]
        metadata = self._pod["metadata"] | {"name": f"plugin-{name}"}
        spec = self._pod["spec"] | {"nodeName": name}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
        writer = PluginPod.model_validate(self._api.create(pod, DRIVER_NAMESPACE)["metadata"])
        ready = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
        self._api.patch("pods", f"{writer.name}/status", {"status": ready}, DRIVER_NAMESPACE)
        gpus = [a100(minor, uuid=_gpu_uuid(name, minor)) for minor in range(8)]
        owner = {"apiVersion": "v1", "kind": "Node", "name": name, "uid": uid}
        self._api.create(
            {
                "apiVersion": self._api.api_version("gpunodes"),
                "kind": "GpuNode",
                "metadata": {"name": name, "ownerReferences": [owner]},
                "status": status_of(*gpus, plugin_pod=writer).to_json(),
            }
        )
        return uid


def _gpu_uuid(name, minor):
    return f"GPU-{uuid.uuid5(uuid.NAMESPACE_DNS, f'{name}.{minor}')}"


def _node(name):
    """With the bulk that a cloud's Node has, and that the controller must read past."""
    labels = {f"cloud.example.com/label-{number}": "some-value" for number in range(20)}
    room = {"cpu": "96", "memory": "680Gi", "ephemeral-storage": "1Ti", "pods": "110"}
    digests = [hashlib.sha256(bytes([number])).hexdigest() for number in range(20)]
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": labels | {"kubernetes.io/hostname": name}},
        "status": {
            "capacity": room,
            "allocatable": room,
            "conditions": [{"type": each, "status": str(each == "Ready")} for each in _CONDITIONS],
            "images": [
                {"names": [f"example.com/image@sha256:{digest}"], "sizeBytes": 10**9}
                for digest in digests
            ],
        },
    }
