"""The parts of the virtual node and of its images that come from Debian 13."""

import shutil

from tests.rig.fetch.apt import mirror, private_apt
from tests.rig.fetch.cache import cached
from tests.rig.vm.host import run

SUITE = "trixie"


def python_root():
    """A minimal Debian with Python, which stands in for the image python:3.13-slim."""

    def build(folder):
        root = folder / "root"
        packages = "--include=ca-certificates,python3,python3-pip,python3-venv"
        # In a mount namespace of its own, an interrupted debootstrap leaves nothing mounted.
        run(
            "unshare",
            "--mount",
            "debootstrap",
            "--variant=minbase",
            packages,
            SUITE,
            root,
            mirror(),
        )
        # Emulated, the node takes about a second for each 3 MB that it imports.
        for unused in ("var/cache/apt", "var/lib/apt", "usr/share/doc", "usr/share/locale"):
            shutil.rmtree(root / unused)
        for device in (root / "dev").iterdir():
            if device.is_char_device():
                device.unlink()

    return cached(f"vm-python-root-{SUITE}", build) / "root"


def node_packages():
    """The kernel and the runtime, only unpacked: no script of theirs runs on this machine."""

    def build(folder):
        with private_apt([SUITE], ["main"]) as apt:
            kernel = apt.describe("linux-image-amd64")[0]["Depends"].split()[0]
            apt.unpack([kernel, "busybox-static", "containerd", "runc"], folder)

    return cached(f"vm-node-packages-{SUITE}", build)
