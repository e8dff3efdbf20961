"""General-purpose distributions, and the GPU Operator's driver container."""

import os
import stat

from tests.rig.roots.binaries import elf
from tests.rig.roots.blueprint import CONTROL, SERVER, SMI, Special

OPERATOR_ROOT = "/run/nvidia/driver"
WSL_DRIVER = "/usr/lib/wsl/drivers/nv_dispi.inf_amd64_0123456789abcdef"


def _vdpau(node, folder):
    name = f"libvdpau_nvidia.so.{node.version}"
    node.add(f"{folder}/{name}", elf(node.arch, "libvdpau_nvidia.so.1"))


def _xorg_modules(node, drivers, extensions):
    node.add(f"{drivers}/nvidia_drv.so", elf(node.arch))
    node.add(f"{extensions}/libglxserver_nvidia.so.{node.version}", elf(node.arch))


def _common(node):
    node.merged_usr()
    node.firmware("/usr/lib/firmware")


def debian(node):
    lib = f"/usr/lib/{node.multiarch}"
    current = f"{lib}/nvidia/current"
    _common(node)
    links = node.libraries(current, private_folder=lib)
    names = [path.rpartition("/")[2] for path in links]
    for name in names:
        alternative = f"/etc/alternatives/nvidia--{name}-{node.multiarch}"
        node.link(f"{lib}/{name}", alternative)
        node.link(alternative, f"{current}/{name}")
    node.cache("/etc", [f"/lib/{node.multiarch}/{name}" for name in names])
    node.loader_settings(multiarch=lib)
    node.programs("/usr/lib/nvidia/current", only=[SMI])
    node.link(f"/usr/bin/{SMI}", f"/etc/alternatives/nvidia--{SMI}")
    node.link(f"/etc/alternatives/nvidia--{SMI}", f"/usr/lib/nvidia/current/{SMI}")
    node.programs("/usr/bin", only=[CONTROL])
    node.programs("/usr/sbin", only=[SERVER])
    node.vendor_files("/usr/share", etc="/etc")
    node.add(f"{current}/nvoptix.bin", "stands in for OptiX's data\n")
    _vdpau(node, current)
    _xorg_modules(node, "/usr/lib/nvidia/current", "/usr/lib/nvidia/current")


def ubuntu(node):
    lib = f"/usr/lib/{node.multiarch}"
    twins = "/usr/lib/i386-linux-gnu" if node.arch == "x86_64" else "/usr/lib/arm-linux-gnueabihf"
    _common(node)
    node.cache("/etc", node.twins(twins) + node.libraries(lib))
    node.loader_settings(compat=twins, multiarch=lib)
    node.programs("/usr/bin")
    node.vendor_files("/usr/share", etc="/etc")
    _vdpau(node, f"{lib}/vdpau")
    _xorg_modules(node, f"{lib}/nvidia/xorg", f"{lib}/nvidia/xorg")
    node.add("/run/nvidia-persistenced/socket", Special(stat.S_IFSOCK))


def rhel(node, twins=True):
    _common(node)
    node.link("/lib64", "usr/lib64")
    links = (node.twins("/usr/lib") if twins else []) + node.libraries("/usr/lib64")
    node.cache("/etc", [path.removeprefix("/usr") for path in links], "compat" if twins else "new")
    node.loader_settings()
    node.programs("/usr/bin")
    node.vendor_files("/usr/share", etc="/etc")
    _vdpau(node, "/usr/lib64/vdpau")
    _xorg_modules(node, "/usr/lib64/xorg/modules/drivers", "/usr/lib64/xorg/modules/extensions")


def gpu_operator(node, base):
    base(node)
    lib = "/usr/lib64" if base is rhel else f"/usr/lib/{node.multiarch}"
    node.glibc(lib)
    node.add("/usr/bin/sh", elf(node.arch))
    node.add("/dev/nvidiactl", Special(stat.S_IFCHR, os.makedev(195, 255)))
    node.add("/run/nvidia-fabricmanager/socket", Special(stat.S_IFSOCK))
    node.move_under(OPERATOR_ROOT)


def gpu_operator_starting(node):
    node.add(f"{OPERATOR_ROOT}/lib", Special(stat.S_IFDIR))


def flatcar(node):
    versioned = f"/opt/nvidia/{node.version}"
    node.merged_usr()
    node.link("/lib64", "usr/lib64")
    node.libraries(f"{versioned}/usr/lib64")
    node.link("/opt/nvidia/current", versioned)
    node.loader_settings(nvidia="/opt/nvidia/current/usr/lib64")
    node.programs("/opt/bin")
    node.link(f"/usr/bin/{SMI}", f"/opt/bin/{SMI}")


def nixos(node):
    def store(letter, name):
        return f"/nix/store/{letter * 32}-{name}"

    package = f"nvidia-x11-{node.version}-6.12.30"
    driver, programs = store("a", package), store("b", f"{package}-bin")
    glibc, graphics, system = store("c", "glibc"), store("d", "graphics"), store("f", "system")
    node.glibc(f"{glibc}/lib")
    node.libraries(f"{driver}/lib", run_path=f"{driver}/lib:{store('g', 'collected')}/lib")
    node.vendor_files(f"{driver}/share", etc=f"{driver}/etc", library_prefix=f"{driver}/lib/")
    node.programs(f"{programs}/bin", interpreter=f"{glibc}/lib/{node.loader}")
    node.firmware(f"{system}/firmware")
    for path in list(node.entries):
        for source, profile in ((driver, graphics), (programs, f"{system}/sw")):
            if path.startswith(f"{source}/"):
                node.link(profile + path.removeprefix(source), path)
    node.link("/run/opengl-driver", graphics)
    node.link("/run/current-system", system)


def wsl2(node):
    lib = "/usr/lib/wsl/lib"
    node.merged_usr()
    node.loader_settings(wsl=lib)
    for folder in (lib, WSL_DRIVER):
        node.add(f"{folder}/libnvidia-ml.so.1", node.library("libnvidia-ml", "libnvidia-ml.so.1"))
        node.add(f"{folder}/libcuda.so.1.1", node.library("libcuda", "libcuda.so.1"))
        node.programs(folder, only=[SMI])
    node.add(f"{lib}/libcuda.so.1", node.library("libcuda", "libcuda.so.1"))
    node.add(f"{lib}/libdxcore.so", elf(node.arch, "libdxcore.so"))
    for name in ("libcuda_loader.so", "libnvidia-ml_loader.so"):
        node.add(f"{WSL_DRIVER}/{name}", elf(node.arch, name))
    node.add("/usr/lib/wsl/drivers/iigd_dch.inf_amd64_fedcba9876543210/libigd.so", elf(node.arch))
    node.add("/proc/misc", "127 dxg\n229 fuse\n")


def jetson(node):
    lib = f"/usr/lib/{node.multiarch}/nvidia"
    node.merged_usr()
    node.loader_settings(tegra=lib)
    node.add(f"{lib}/libnvidia-ml.so.1", node.library("libnvidia-ml", "libnvidia-ml.so.1"))
    node.add(f"{lib}/libcuda.so.1.1", node.library("libcuda", "libcuda.so.1"))
    node.link(f"{lib}/libcuda.so.1", "libcuda.so.1.1")
    for name in ("libnvrm_gpu.so", "libnvrm_mem.so", "libnvos.so"):
        node.add(f"{lib}/{name}", elf(node.arch, name))
    node.programs("/usr/sbin", only=[SMI])
    # Majors that Linux keeps for local use, so that these nodes open nothing.
    for minor, name in enumerate(("nvgpu/igpu0/ctrl", "nvhost-gpu", "nvmap", "nvhost-vic")):
        node.add(f"/dev/{name}", Special(stat.S_IFCHR, os.makedev(120, minor)))
