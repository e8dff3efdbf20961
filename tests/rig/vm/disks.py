"""What the virtual node boots from: a kernel, an initramfs, a read-only root and a /var."""

import json
import lzma
import re
import shutil
from pathlib import Path

from tests.rig.fetch import conda
from tests.rig.fetch.cache import cached
from tests.rig.vm import debian
from tests.rig.vm.host import fingerprint, run

GUEST = Path(__file__).parent / "guest"
MODULES = (
    "crc32c_generic",
    "ext4",
    "virtio_blk",
    "virtio_net",
    "9pnet_virtio",
    "9p",
    "overlay",
    "veth",
)
LOADER = "ld-linux-x86-64.so.2"
LIBRARIES = ("libc.so.6", "libseccomp.so.2", "libdl.so.2", "libpthread.so.0", "libresolv.so.2")


def kernel():
    return next((debian.node_packages() / "boot").glob("vmlinuz-*"))


def busybox():
    return debian.node_packages() / "usr/bin/busybox"


def initramfs():
    script = (GUEST / "initramfs.sh").read_bytes()

    def build(folder):
        root = folder / "root"
        for name in ("bin", "dev", "modules", "root"):
            (root / name).mkdir(parents=True)
        shutil.copy(busybox(), root / "bin")
        (root / "init").write_bytes(script)
        (root / "init").chmod(0o755)
        for number, (name, code) in enumerate(_modules_in_loading_order().items()):
            (root / "modules" / f"{number:02}-{name}.ko").write_bytes(code)
        names = "\n".join(str(path.relative_to(root)) for path in sorted(root.rglob("*")))
        run(busybox(), "cpio", "-o", "-H", "newc", "-F", folder / "cpio", input=names, cwd=root)

    return cached(f"vm-initramfs-{fingerprint(script, MODULES, kernel().name)}", build) / "cpio"


def _modules_in_loading_order():
    paths = {
        path.name.removesuffix(".ko.xz").replace("-", "_"): path
        for path in debian.node_packages().rglob("*.ko.xz")
    }
    ordered = {}

    def add(name):
        if name not in ordered:
            code = lzma.decompress(paths[name].read_bytes())
            needs = re.search(rb"\0depends=([^\0]*)", code)[1].decode().replace("-", "_")
            for need in filter(None, needs.split(",")):
                add(need)
            ordered[name] = code

    for name in MODULES:
        add(name)
    return ordered


def _system_programs():
    """The node's own programs, made to run from /system on a loader and a glibc of their own.

    The rest of the root can then be just what the fixture has, which is no shell, and on Talos a
    foreign glibc.
    """
    packages = debian.node_packages()
    kubelet = conda.install(f"kubernetes-node=={conda.KUBERNETES_RELEASES['1.34']}") / "bin/kubelet"
    cni = conda.install("cni-plugins==1.3.0") / "lib/cni"
    programs = [kubelet, *(cni / name for name in ("host-local", "loopback", "ptp"))]
    for name in ("containerd", "containerd-shim-runc-v2", "ctr", "runc"):
        programs.append(packages / "usr/bin" / name)

    def build(folder):
        system, glibc = folder / "system", debian.python_root() / "usr/lib/x86_64-linux-gnu"
        for name in ("bin", "lib"):
            (system / name).mkdir(parents=True)
        for name in LIBRARIES:
            shutil.copy(glibc / name, system / "lib")
        # In place, because patchelf breaks programs that Go linked by itself.
        _copy_replacing(glibc / LOADER, system / "ld.so", "/etc/ld.so.cache", "/system/so.cache")
        for program in programs:
            _copy_replacing(
                program, system / "bin" / program.name, f"/lib64/{LOADER}", "/system/ld.so"
            )
        ldconfig = debian.python_root() / "usr/sbin/ldconfig"
        run(ldconfig, "-r", folder, "-C", "/system/so.cache", "/system/lib")
        shutil.copy(busybox(), system / "bin")
        for applet in set(run(busybox(), "--list").split()) - {"busybox"}:
            (system / "bin" / applet).symlink_to("busybox")

    return cached(f"vm-system-{fingerprint(*programs, LIBRARIES)}", build) / "system"


def _copy_replacing(source, target, old_path, new_path):
    old = old_path.encode() + b"\0"
    target.write_bytes(
        source.read_bytes().replace(old, new_path.encode().ljust(len(old), b"\0"), 1)
    )
    target.chmod(0o755)


def make_root_disk(root, disk):
    """Add the node's own files to the folder `root`, which may hold a fixture, and pack it."""
    system = root / "system"
    shutil.copytree(_system_programs(), system, symlinks=True)
    (system / "etc/cni").mkdir(parents=True)
    shutil.copy(GUEST / "cni.conflist", system / "etc/cni")
    for name in ("containerd.toml", "kubelet.yaml"):
        shutil.copy(GUEST / name, system / "etc")
    (system / "etc/base-spec.json").write_text(json.dumps(_base_runtime_spec()))
    for source, name in (("init.sh", "init"), ("record_hook.sh", "bin/nvidia-cdi-hook")):
        shutil.copyfile(GUEST / source, system / name)
        (system / name).chmod(0o755)
    for name in ("dev", "etc", "proc", "run", "sys", "tmp", "var"):
        (root / name).mkdir(exist_ok=True)
    for name, content in {
        "group": "root:x:0:\n",
        "hosts": "127.0.0.1 localhost\n",
        "machine-id": f"{1:032}\n",
        "passwd": "root:x:0:0::/:\n",
        "resolv.conf": "",
    }.items():
        (root / "etc" / name).write_text(content)
    run("mke2fs", "-q", "-t", "ext4", "-O", "^has_journal", "-d", root, disk, "1G")
    shutil.rmtree(system)


def make_empty_disk(disk):
    run("mke2fs", "-q", "-t", "ext4", "-E", "lazy_itable_init=0", disk, "8G")


def _base_runtime_spec():
    """containerd's defaults, and the simulated GPU's state, which like hardware all share."""
    names = "AUDIT_WRITE CHOWN DAC_OVERRIDE FOWNER FSETID KILL MKNOD NET_BIND_SERVICE NET_RAW"
    names += " SETFCAP SETGID SETPCAP SETUID SYS_CHROOT"
    capabilities = [f"CAP_{name}" for name in names.split()]
    mounts = (
        ("/proc", "proc", "proc", "nosuid,noexec,nodev"),
        ("/dev", "tmpfs", "tmpfs", "nosuid,strictatime,mode=755,size=65536k"),
        ("/dev/pts", "devpts", "devpts", "nosuid,noexec,newinstance,ptmxmode=0666,mode=0620,gid=5"),
        ("/dev/shm", "tmpfs", "shm", "nosuid,noexec,nodev,mode=1777,size=65536k"),
        ("/dev/mqueue", "mqueue", "mqueue", "nosuid,noexec,nodev"),
        ("/sys", "sysfs", "sysfs", "nosuid,noexec,nodev,ro"),
        ("/run/simulated-gpu", "bind", "/run/simulated-gpu", "bind,rw"),
    )
    return {
        "ociVersion": "1.1.0",
        "root": {"path": "rootfs"},
        "process": {
            "cwd": "/",
            "user": {"uid": 0, "gid": 0},
            "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), capabilities),
        },
        "mounts": [
            {"destination": target, "type": kind, "source": source, "options": options.split(",")}
            for target, kind, source, options in mounts
        ],
        "linux": {
            "resources": {"devices": [{"allow": False, "access": "rwm"}]},
            "namespaces": [{"type": name} for name in ("pid", "ipc", "uts", "mount", "network")],
        },
    }
