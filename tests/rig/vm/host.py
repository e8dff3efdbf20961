"""What the virtual node needs of this machine."""

import hashlib
import os
import platform
import shutil
import subprocess

from tests.rig.fetch.apt import distribution

# Each program, and its Debian package. None of these brings a container runtime or a service.
PACKAGES = {
    "buildah": "buildah",
    "debootstrap": "debootstrap",
    "ip": "iproute2",
    "mke2fs": "e2fsprogs",
    "qemu-system-x86_64": "qemu-system-x86",
}


class HostError(Exception):
    pass


def prepare_host(say):
    """Check that this machine can hold the virtual node, and install the programs it lacks."""
    if distribution()[0] != "debian" or platform.machine() != "x86_64":
        raise HostError("the virtual node is made from the apt mirror of a Debian amd64 machine")
    if os.geteuid() != 0:
        raise HostError("the virtual node needs root, for debootstrap and a network namespace")
    if missing := [package for program, package in PACKAGES.items() if not shutil.which(program)]:
        say(f"Installing Debian packages on this machine: {' '.join(missing)}")
        run("apt-get", "update")
        environment = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
        run("apt-get", "install", "--yes", "--no-install-recommends", *missing, env=environment)


def run(*command, **options):
    """Run a program to its end, and return what it printed."""
    words = [str(word) for word in command]
    result = subprocess.run(words, capture_output=True, text=True, check=False, **options)
    if result.returncode:
        raise HostError(f"{' '.join(words)} failed:\n{(result.stdout + result.stderr)[-4000:]}")
    return result.stdout


def fingerprint(*parts):
    """A short hash of texts and bytes, to name a cached folder after its inputs."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part if isinstance(part, bytes) else str(part).encode())
        digest.update(b"\0")
    return digest.hexdigest()[:12]
