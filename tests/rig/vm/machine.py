"""One QEMU machine under software emulation, and the commands that the rig runs in it."""

import socket
from contextlib import suppress
from pathlib import Path

from tests.rig.cluster.processes import Servers
from tests.rig.cluster.waiting import wait_for
from tests.rig.vm import disks, oci
from tests.rig.vm.network import NODE_ADDRESS, TAP

SHELL_PORT = 2222
# The node's probes and deadlines run on the real clock, and it misses them with less than about
# half a core. So on a busy machine its one processor goes first.
NICENESS = -10
# Without the features that are slow to emulate. ERMS, for one, makes copies go byte by byte.
PROCESSOR = "max,erms=off,fsrm=off,la57=off,pku=off,smap=off"
KERNEL_ARGUMENTS = (
    # QEMU translates a library's code anew for each address that it is loaded at.
    "norandmaps",
    # Hardening costs emulated time, and guards nothing here.
    "mitigations=off init_on_alloc=0 nokaslr audit=0 lsm=capability cryptomgr.notests",
    # A busy host makes an emulated clock look broken.
    "tsc=reliable no_timer_check nowatchdog",
    "console=ttyS0 quiet panic=-1",
)


class GuestError(Exception):
    pass


class Machine:
    """Boots from root.img and var.img in `folder`, and shares the folder `rig` there.

    The caller is in the private network.
    """

    def __init__(self, folder):
        self.folder = folder
        self.share = folder / "rig"
        self.share.mkdir(exist_ok=True)

    def __enter__(self):
        self._servers = Servers(self.folder)
        return self

    def __exit__(self, *_):
        self._servers.close()

    def power_on(self):
        """Returns once containerd is up."""
        options = (
            # With two processors, QEMU 7.2 can run stale code while the kernel patches itself.
            f"-accel tcg -machine q35 -cpu {PROCESSOR} -smp 1 -m 4G",
            "-nodefaults -display none -serial stdio -no-reboot",
            "-drive file=root.img,format=raw,if=virtio,readonly=on",
            "-drive file=var.img,format=raw,if=virtio,cache=unsafe",
            f"-netdev tap,id=net,ifname={TAP},script=no,downscript=no",
            "-device virtio-net-pci,netdev=net,romfile=",
            "-virtfs local,security_model=passthrough,multidevs=remap,path=rig,mount_tag=rig",
        )
        argv = [
            "nice",
            f"--adjustment={NICENESS}",
            "qemu-system-x86_64",
            *" ".join(options).split(),
        ]
        argv += ["-kernel", disks.kernel(), "-initrd", disks.initramfs()]
        self._servers.start("qemu", [*argv, "-append", " ".join(KERNEL_ARGUMENTS)])
        _favour(self._servers.pid("qemu"))
        wait_for(self._answers, "the virtual node to boot", 600, 0.5)

    def power_off(self):
        """Cut the power, with the disk written but no process warned."""
        self.run("sync")
        self._servers.stop("qemu")

    def run(self, script, timeout_seconds=600):
        """Run a shell script as the node's root, and return what it printed."""
        with socket.create_connection((NODE_ADDRESS, SHELL_PORT), timeout_seconds) as shell:
            shell.sendall(f"(set -e\n{script}\n) < /dev/null 2>&1; echo :$?; exit\n".encode())
            with shell.makefile(errors="replace") as answer:
                output, _, status = answer.read().rpartition(":")
        if status != "0\n":
            raise GuestError(f"`{script}` failed on the node:\n{output}")
        return output

    def import_images(self, images, *, without=()):
        archive = self.share / "images.tar"
        oci.write_archive(archive, images, without=without)
        self.run("ctr --namespace k8s.io images import /run/rig/images.tar", timeout_seconds=3600)
        archive.unlink()

    def check(self):
        """Raise if QEMU has ended, as it does when the kernel panics."""
        self._servers.check()

    def console(self):
        return self._servers.log("qemu")

    def _answers(self):
        self.check()
        try:
            return self.run("echo up", timeout_seconds=10)
        except OSError:
            return False


def _favour(pid):
    """Where Linux shares time among sessions first, a process's own niceness counts for little."""
    with suppress(OSError):
        Path(f"/proc/{pid}/autogroup").write_text(str(NICENESS))
