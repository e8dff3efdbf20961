"""The list of fixtures."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tests.rig.roots import appliances, distributions
from tests.rig.roots.distributions import OPERATOR_ROOT, gpu_operator, rhel, ubuntu


@dataclass(frozen=True)
class Layout:
    platform: str
    draw: Callable  # adds the node's files to a Blueprint
    driver_root: str = "/"  # what a user would set nvidiaDriverRoot to
    read_only: tuple[str, ...] = ()
    has_mps: bool = True
    has_driver: bool = True


def _gke(draw, root):
    return Layout("gke", draw, root, (root,))


LAYOUTS = {
    "gke-ubuntu": _gke(appliances.gke_ubuntu, "/opt/nvidia"),
    "gke-cos": _gke(appliances.gke_cos, "/home/kubernetes/bin/nvidia"),
    **{
        f"talos-1.{minor}{suffix}": Layout(
            "talos", partial(appliances.talos, minor=minor), root, ("/usr/local",)
        )
        for minor in range(7, 14)
        for suffix, root in (("", "/"), ("-usr-local", "/usr/local"))
    },
    **{
        f"bottlerocket-{year}": Layout(
            "bottlerocket", partial(appliances.bottlerocket, year=year), has_mps=year > 2024
        )
        for year in (2024, 2025, 2026)
    },
    "gpu-operator": Layout("gpu-operator", partial(gpu_operator, base=ubuntu), OPERATOR_ROOT),
    "gpu-operator-rhel": Layout("gpu-operator", partial(gpu_operator, base=rhel), OPERATOR_ROOT),
    "gpu-operator-starting": Layout(
        "gpu-operator",
        distributions.gpu_operator_starting,
        OPERATOR_ROOT,
        has_mps=False,
        has_driver=False,
    ),
    "debian": Layout("debian", distributions.debian),
    "ubuntu": Layout("ubuntu", ubuntu),
    "rhel": Layout("rhel", rhel),
    "al2023": Layout("eks", partial(rhel, twins=False)),
    "flatcar": Layout("flatcar", distributions.flatcar),
    "nixos": Layout("nixos", distributions.nixos),
    "wsl2": Layout("wsl2", distributions.wsl2, has_mps=False),
    "jetson": Layout("jetson", distributions.jetson, has_mps=False),
}
