"""Nodes with no shell in the driver root: GKE, Talos and Bottlerocket."""

import stat

from tests.rig.roots.binaries import elf
from tests.rig.roots.blueprint import CONTROL, SERVER, SMI, Special

FOLDER = Special(stat.S_IFDIR)


def gke_ubuntu(node):
    node.libraries("/lib64")
    node.programs("/bin")
    node.move_under("/opt/nvidia")


def gke_cos(node):
    node.libraries("/lib64")
    node.programs("/bin")
    node.firmware("/firmware")
    node.vendor_files("/share", vulkan="/.", library_prefix="/usr/local/nvidia/lib64/")
    for name in ("drivers", "bin-workdir", "drivers-workdir", "lib64-workdir"):
        node.add(f"/{name}", FOLDER)
    node.add("/nvidia-installer.log", "nvidia-installer log file\n")
    node.move_under("/home/kubernetes/bin/nvidia")


def talos(node, minor):
    glibc = {7: "/usr/local/glibc/lib", 8: "/usr/local/glibc/lib", 13: "/usr/local/lib"}.get(
        minor, "/usr/local/glibc/usr/lib"
    )
    node.glibc(glibc)
    links = node.libraries("/usr/local/lib" if minor == 7 else glibc)
    node.cache("/etc" if minor == 13 else "/usr/local/glibc/etc", [*links, f"{glibc}/libc.so.6"])
    node.programs("/usr/local/bin")
    node.firmware("/lib/firmware" if minor <= 9 else "/usr/lib/firmware")
    if node.arch == "x86_64" or minor >= 12:
        folder = "/lib64" if minor <= 9 else "/usr/lib"
        node.link(f"{folder}/{node.loader}", f"{glibc}/{node.loader}")
    if minor >= 10:
        node.merged_usr()
        node.link("/lib64", "usr/lib")
        node.add("/usr/bin", FOLDER)
    if 9 <= minor <= 12:
        _talos_glibc_links(node, "/sbin" if minor == 9 else "/usr/bin")
    if minor == 13:
        node.link("/usr/local/lib64", "lib/")
        node.link(f"/usr/bin/{SMI}", f"/usr/local/bin/{SMI}")


def _talos_glibc_links(node, ldconfig_folder):
    links = {
        "lib": "usr/lib/",
        "lib64": "usr/lib/",
        "bin": "usr/bin/",
        "sbin": "usr/sbin/",
        "usr/lib64": "lib/",
    }
    for name, target in links.items():
        node.link(f"/usr/local/glibc/{name}", target)
    node.add("/usr/local/glibc/usr/sbin/ldconfig", elf(node.arch))
    node.link(f"{ldconfig_folder}/ldconfig", "/usr/local/glibc/usr/sbin/ldconfig")


def bottlerocket(node, year):
    usr = f"/{node.arch}-bottlerocket-linux-gnu/sys-root/usr"
    tesla = f"{usr}/lib/nvidia/tesla"
    node.link("/usr", usr)
    node.merged_usr()
    node.glibc(f"{usr}/lib")
    node.firmware(f"{usr}/lib/firmware")
    links = node.libraries(f"{usr}/lib" if year >= 2026 else tesla)
    node.cache("/etc", [path.replace(usr, "/usr") for path in links])
    node.loader_settings(nvidia="/usr/lib/nvidia/tesla")
    if year == 2024:
        node.programs(f"{usr}/libexec/nvidia/tesla/bin", only=[SMI])
    else:
        node.programs(f"{usr}/bin", only=[SMI, CONTROL, SERVER])
    if year >= 2026:
        for name in [path.rpartition("/")[2] for path in node.entries]:
            if name.endswith(f".so.{node.version}"):
                node.link(f"{tesla}/{name}", f"../../{name}")
