"""A node's files as a plain mapping, with the parts that layouts are put together from."""

import json
import platform
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tests.rig.fetch.glibc import foreign_glibc
from tests.rig.fetch.nvidia import driver_files
from tests.rig.gpu import build_library, build_smi
from tests.rig.roots.binaries import elf, ld_so_cache, with_interpreter

# With the number in each SONAME. A private library's SONAME is its file name.
PUBLIC_LIBRARIES = {
    "libnvidia-ml": 1,
    "libcuda": 1,
    "libnvidia-ptxjitcompiler": 1,
    "libnvidia-nvvm": 4,
    "libnvidia-opencl": 1,
    "libnvcuvid": 1,
    "libnvidia-encode": 1,
    "libnvidia-allocator": 1,
    "libEGL_nvidia": 0,
    "libGLX_nvidia": 0,
}
PRIVATE_LIBRARIES = ("libnvidia-glcore", "libnvidia-rtcore")
CONTROL, SERVER, SMI = "nvidia-cuda-mps-control", "nvidia-cuda-mps-server", "nvidia-smi"


@dataclass(frozen=True)
class Link:
    target: str


@dataclass(frozen=True)
class Special:
    """A folder, socket or device node."""

    file_type: int
    device: int = 0


class Blueprint:
    """`entries` maps absolute paths to a Link, a Special, a Path to take, or bytes.

    For this machine's architecture, NVML, libcuda and the programs really run. All else is a
    generated ELF file with the right machine type and SONAME.
    """

    def __init__(self, arch, version, mps, image_release=None):
        self.entries = {}
        self.arch, self.version = arch, version
        self.multiarch = f"{arch}-linux-gnu"
        self.loader = {"x86_64": "ld-linux-x86-64.so.2", "aarch64": "ld-linux-aarch64.so.1"}[arch]
        self.program_names = (SMI, CONTROL, SERVER) if mps else (SMI,)
        self._native = arch == platform.machine()
        self._image_release = image_release

    def add(self, path, entry):
        self.entries[path] = entry.encode() if isinstance(entry, str) else entry

    def link(self, path, target):
        self.add(path, Link(target))

    def library(self, stem, soname, run_path=None):
        if self._native and stem == "libnvidia-ml":
            return build_library(self.version)
        if self._native and stem == "libcuda":
            return driver_files().library(stem)
        return elf(self.arch, soname, run_path)

    def libraries(self, folder, private_folder=None, run_path=None):
        """Returns the paths of the SONAME links, which are what a cache lists."""
        links = []
        for stem, number in PUBLIC_LIBRARIES.items():
            name, soname = f"{stem}.so.{self.version}", f"{stem}.so.{number}"
            self.add(f"{folder}/{name}", self.library(stem, soname, run_path))
            self.link(f"{folder}/{soname}", name)
            links.append(f"{folder}/{soname}")
        self.link(f"{folder}/libcuda.so", "libcuda.so.1")
        shared = private_folder or folder
        for stem in PRIVATE_LIBRARIES:
            name = f"{stem}.so.{self.version}"
            self.add(f"{shared}/{name}", elf(self.arch, name, run_path))
        self.add(f"{shared}/libnvidia-egl-gbm.so.1.1.2", elf(self.arch, "libnvidia-egl-gbm.so.1"))
        self.link(f"{shared}/libnvidia-egl-gbm.so.1", "libnvidia-egl-gbm.so.1.1.2")
        return links

    def twins(self, folder):
        """The 32-bit libraries of the same names."""
        links = []
        for stem in ("libnvidia-ml", "libcuda"):
            name = f"{stem}.so.{self.version}"
            self.add(f"{folder}/{name}", elf("i386" if self.arch == "x86_64" else "arm"))
            self.link(f"{folder}/{stem}.so.1", name)
            links.append(f"{folder}/{stem}.so.1")
        return links

    def programs(self, folder, only=(SMI, CONTROL, SERVER), interpreter=None):
        for name in (name for name in self.program_names if name in only):
            if not self._native:
                program = elf(self.arch, interpreter=interpreter or f"/lib/{self.loader}")
            else:
                program = build_smi() if name == SMI else driver_files().program(name)
                if interpreter:
                    program = with_interpreter(program.read_bytes(), interpreter)
            self.add(f"{folder}/{name}", program)

    def glibc(self, folder):
        for name, file in self._glibc.items():
            self.add(f"{folder}/{name}", file)

    def firmware(self, folder):
        for name in ("gsp_ga10x.bin", "gsp_tu10x.bin"):
            self.add(f"{folder}/nvidia/{self.version}/{name}", f"stands in for {name}\n")

    def vendor_files(self, share, vulkan=None, etc=None, library_prefix=""):
        for path, library in (
            (f"{share}/glvnd/egl_vendor.d/10_nvidia.json", "libEGL_nvidia.so.0"),
            (f"{vulkan or share}/vulkan/icd.d/nvidia_icd.json", "libGLX_nvidia.so.0"),
        ):
            icd = {
                "file_format_version": "1.0.0",
                "ICD": {"library_path": library_prefix + library},
            }
            self.add(path, json.dumps(icd, indent=4))
        if etc:
            self.add(f"{etc}/OpenCL/vendors/nvidia.icd", f"{library_prefix}libnvidia-opencl.so.1\n")

    def cache(self, etc, paths, form="new"):
        self.add(f"{etc}/ld.so.cache", ld_so_cache(paths, form))

    def loader_settings(self, **files):
        self.add("/etc/ld.so.conf", "include ld.so.conf.d/*.conf\n")
        for name, folder in files.items():
            self.add(f"/etc/ld.so.conf.d/{name}.conf", f"# {name}\n{folder}\n")

    def merged_usr(self):
        for name in ("bin", "lib", "sbin"):
            self.link(f"/{name}", f"usr/{name}")

    def move_under(self, folder):
        self.entries = {f"{folder}{path}": entry for path, entry in self.entries.items()}

    @cached_property
    def _glibc(self) -> dict[str, Path | bytes]:
        if self._native:
            return {path.name: path for path in foreign_glibc(self._image_release).iterdir()}
        return {name: elf(self.arch, name) for name in (self.loader, "libc.so.6", "libm.so.6")}
