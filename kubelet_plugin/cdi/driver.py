"""Giving a container the driver's files with mounts alone, so that a node needs no toolkit."""

import posixpath
from collections.abc import Iterator
from functools import lru_cache

from dra_driver.driver_root import DriverFile, DriverFiles
from kubelet_plugin.cdi.edits import Edits, Hook, Mount

_READ_ONLY = ("ro", "nosuid", "nodev", "rbind", "rprivate")
_SOCKET = ("nosuid", "nodev", "noexec", "rbind", "rprivate")

# The image's loader is unknown. With no cache entry and no LD_LIBRARY_PATH, Debian's, Arch's and
# musl's look in the first, and RHEL's and SUSE's in the second. Where one is a link to the other,
# the runtime follows it and the second mount covers the first with the same file.
_LIBRARY_FOLDERS = ("/usr/lib", "/usr/lib64")
# The one to name to tools, as it never holds 32-bit libraries.
_NAMED_FOLDER = "/usr/lib64"

# Other names that programs and linkers use for a library.
_LINK_NAMES = {
    "libcuda.so.1": ("libcuda.so",),
    "libGLX_nvidia.so.0": ("libGLX_indirect.so.0",),
    "libnvcuvid.so.1": ("libnvcuvid.so",),
    "libnvidia-encode.so.1": ("libnvidia-encode.so",),
    "libnvidia-ml.so.1": ("libnvidia-ml.so",),
    "libnvidia-opticalflow.so.1": ("libnvidia-opticalflow.so",),
}


@lru_cache(maxsize=4)
def driver_edits(files: DriverFiles, hook_path: str | None) -> Edits:
    """Sets neither PATH nor LD_LIBRARY_PATH, as CDI would replace the image's own values."""
    # A container keeps the mounts that it started with, so it must not start on half a driver.
    files.require("libcuda.so.1")
    mounts = [Mount(str(folder), str(folder), _READ_ONLY) for folder in files.runtime_folders]
    mounts += [Mount(str(file.host_path), path, _READ_ONLY) for file, path in _placements(files)]
    mounts += [Mount(str(s.host_path), f"/var/run/{s.name}", _SOCKET) for s in files.sockets]
    return Edits(
        env=(
            # Keeps NVIDIA's runtime, where a node has it, from adding every GPU.
            "NVIDIA_VISIBLE_DEVICES=void",
            f"NVIDIA_CTK_LIBCUDA_DIR={_NAMED_FOLDER}",
            # Triton otherwise asks `ldconfig -p`, which knows only what the image was built with.
            f"TRITON_LIBCUDA_PATH={_NAMED_FOLDER}",
        ),
        mounts=tuple({mount.container_path: mount for mount in mounts}.values()),
        hooks=_hooks(hook_path, files.version) if hook_path else (),
    )


def _placements(files: DriverFiles) -> Iterator[tuple[DriverFile, str]]:
    for library in files.libraries:
        for path in _library_paths(library, files.machine):
            yield library, path
    for library in files.pinned_libraries:
        # No mount point can be made inside a read-only folder, which has the file already.
        if not any(library.name.startswith(f"{folder}/") for folder in files.runtime_folders):
            yield library, library.name
    for program in files.programs:
        yield program, f"/usr/bin/{program.name}"
    for firmware in files.firmware:
        yield firmware, f"/lib/firmware/{firmware.name}"
    for data in files.data:
        folder = "/etc" if data.name.startswith(("vulkan/", "OpenCL/")) else "/usr/share"
        yield data, f"{folder}/{data.name}"
    for module in files.xorg_modules:
        for folder in _LIBRARY_FOLDERS:
            yield module, f"{folder}/xorg/modules/{module.name}"


def _library_paths(library: DriverFile, machine: str) -> list[str]:
    names = [library.name, *_LINK_NAMES.get(library.name, ())]
    if library.name.startswith("libnvidia-vulkan-producer.so."):
        names.append("libnvidia-vulkan-producer.so")
    if library.name.startswith("libnvidia-nvvm.so."):
        names.append(library.host_path.name)  # the OpenCL driver names it with the version
    paths = [f"{folder}/{name}" for folder in _LIBRARY_FOLDERS for name in names]
    if library.name == "libnvidia-allocator.so.1":
        # Mesa opens its GBM backends by path, below its own library folder.
        folders = (*_LIBRARY_FOLDERS, f"/usr/lib/{machine}-linux-gnu")
        paths += [f"{folder}/gbm/nvidia-drm_gbm.so" for folder in folders]
    return paths


def _hooks(path: str, version: str | None) -> tuple[Hook, ...]:
    name = posixpath.basename(path)
    program = (name, "hook") if name.startswith("nvidia-ctk") else (name,)
    # The first lists the image's newer libcuda, if it has one, for the second to put in the cache.
    commands = [("enable-cuda-compat", f"--host-driver-version={version}")] if version else []
    return tuple(
        Hook(path, (*program, *command))
        for command in [*commands, ("update-ldcache", "--folder", _NAMED_FOLDER)]
    )
