"""NVIDIA's real MPS programs and libraries, from the packages of the machine's distribution."""

import platform
import re
import shutil
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tests.rig.fetch.apt import AptError, distribution, private_apt
from tests.rig.fetch.cache import cached

DEBIAN_PACKAGES = ("nvidia-cuda-mps", "libcuda1", "libnvidia-ml1", "nvidia-smi")
PROGRAMS = ("nvidia-cuda-mps-control", "nvidia-cuda-mps-server", "nvidia-smi")
LIBRARIES = ("libcuda", "libnvidia-ml")
PREFERRED_BRANCH = 550


@dataclass(frozen=True)
class RealDriver:
    """`folder` has the programs in `bin`, and the libraries with their SONAME links in `lib`."""

    folder: Path
    version: str

    def program(self, name):
        return self.folder / "bin" / name

    def library(self, stem):
        return self.folder / "lib" / f"{stem}.so.{self.version}"


@cache
def driver_files():
    folder = cached(f"nvidia-driver-1-{platform.machine()}", _fetch)
    return RealDriver(folder, (folder / "version").read_text())


def _fetch(folder):
    unpacked = folder / "unpacked"
    family, codename = distribution()
    (_unpack_ubuntu if family == "ubuntu" else _unpack_debian)(codename, unpacked)
    files = {path.name: path for path in unpacked.rglob("*") if _is_plain_file(path)}
    (version,) = (name.removeprefix("libcuda.so.") for name in files if "libcuda.so." in name)
    (folder / "bin").mkdir()
    (folder / "lib").mkdir()
    for name in PROGRAMS:
        files[name].rename(folder / "bin" / name)
    for stem in LIBRARIES:
        name = f"{stem}.so.{version}"
        files[name].rename(folder / "lib" / name)
        (folder / "lib" / f"{stem}.so.1").symlink_to(name)
    (folder / "version").write_text(version)
    shutil.rmtree(unpacked)


def _is_plain_file(path):
    return path.is_file() and not path.is_symlink() and "share" not in path.parts[-4:]


def _unpack_debian(codename, destination):
    """Debian 13's driver, which runs on Debian 12 too, or else the machine's own release's."""
    try:
        with private_apt(["trixie"], ["non-free"]) as apt:
            apt.unpack(DEBIAN_PACKAGES, destination)
    except AptError:
        if codename == "trixie":
            raise
        shutil.rmtree(destination, ignore_errors=True)
        with private_apt([codename], ["non-free"]) as apt:
            apt.unpack(DEBIAN_PACKAGES, destination)


def _unpack_ubuntu(codename, destination):
    with private_apt([codename, f"{codename}-updates"], ["restricted"]) as apt:
        branch = choose_ubuntu_branch(apt.describe("^libnvidia-compute-[0-9]+(-server)?$"))
        stems = ("libnvidia-compute", "nvidia-compute-utils", "nvidia-utils")
        apt.unpack([f"{stem}-{branch}" for stem in stems], destination)


def choose_ubuntu_branch(packages):
    """The suffix, such as `535-server`, of the real driver that is nearest to Debian 13's.

    Ubuntu turns a retired branch's packages into empty ones that depend on a later branch.
    """
    branches = {
        match[1]: int(match[2])
        for package in packages
        if (match := re.fullmatch(r"libnvidia-compute-((\d+)(-server)?)", package["Package"]))
        and int(package.get("Installed-Size", 0)) > 10_000
    }
    if not branches:
        raise AptError("Ubuntu's component restricted has no libnvidia-compute package")
    return min(sorted(branches), key=lambda name: abs(branches[name] - PREFERRED_BRANCH))
