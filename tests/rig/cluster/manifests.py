"""Build the objects that tests apply, written for resource.k8s.io/v1."""

import copy

from dra_driver.names import DRIVER_NAME


def request(name="gpu", device_class="gpu.nvidia.com", *, where=None, **fields):
    """`where` is a CEL selector. `fields` may hold `count` or `adminAccess`."""
    selectors = {"selectors": [{"cel": {"expression": where}}]} if where else {}
    return {"name": name, "exactly": {"deviceClassName": device_class, **selectors, **fields}}


def config(sharing, *, kind="GpuConfig", requests=()):
    parameters = {"apiVersion": "resource.nvidia.com/v1beta1", "kind": kind, "sharing": sharing}
    return {"requests": list(requests), "opaque": {"driver": DRIVER_NAME, "parameters": parameters}}


def mps(*, kind="GpuConfig", requests=(), **settings):
    """`settings` are the fields of mpsConfig."""
    return config({"strategy": "MPS", "mpsConfig": settings}, kind=kind, requests=requests)


def time_slicing(interval, **options):
    return config(
        {"strategy": "TimeSlicing", "timeSlicingConfig": {"interval": interval}}, **options
    )


def claim(name, *configs, requests=None):
    """A ResourceClaim, by default for one whole GPU."""
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaim",
        "metadata": {"name": name},
        "spec": {"devices": {"requests": requests or [request()], "config": list(configs)}},
    }


def container(name="main", *, claims=None, uid=None, **fields):
    """`claims` holds entries such as {"name": claim, "request": request}; by default all."""
    made = {"name": name, "image": "debian:12", "command": ["sleep", "infinity"], **fields}
    if claims is not None:
        made["resources"] = {"claims": claims}
    if uid is not None:
        made["securityContext"] = {"runAsUser": uid, **made.get("securityContext", {})}
    return made


def pod(name, *claim_names, containers=None, **fields):
    """A pod that may run on GKE's GPU nodes. `fields` go into its spec."""
    every_claim = {"claims": [{"name": each} for each in claim_names]}
    spec = {
        "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
        "resourceClaims": [{"name": each, "resourceClaimName": each} for each in claim_names],
        "containers": [{"resources": every_claim, **each} for each in containers or [container()]],
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec | fields}


def converted(manifest, api_version):
    """A v1 claim, template or class as `api_version` has it. Anything else is left as it is."""
    if manifest.get("apiVersion") != "resource.k8s.io/v1":
        return manifest
    manifest = copy.deepcopy(manifest) | {"apiVersion": api_version}
    if api_version.endswith("/v1beta1"):
        spec = manifest.get("spec", {})
        for each in spec.get("spec", spec).get("devices", {}).get("requests", ()):
            each |= each.pop("exactly", {})
    return manifest
