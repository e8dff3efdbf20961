"""A very small container runtime: `python runtime.py SPEC`, where SPEC is JSON.

With a `root` in the spec, the command gets its own PID, IPC and mount namespaces and an empty
file system, to which `edits` (CDI's containerEdits) are applied. The first line of output is then
its PID as seen from outside. Without one, it gets only a mount namespace, as the daemon's pod does.
"""

import ctypes
import json
import os
import signal
import stat
import sys
from pathlib import Path

NEW_MOUNTS, NEW_IPC, NEW_PIDS = 0x20000, 0x8000000, 0x20000000
READ_ONLY, REMOUNT, BIND, RECURSIVE, PRIVATE = 0x1, 0x20, 0x1000, 0x4000, 0x40000
SET_PARENT_DEATH_SIGNAL = 1

libc = ctypes.CDLL(None, use_errno=True)


def check(result, action):
    if result:
        raise OSError(f"cannot {action}: {os.strerror(ctypes.get_errno())}")


def mount(source, target, kind=None, flags=0):
    arguments = (os.fsencode(source), os.fsencode(target), kind and kind.encode())
    check(libc.mount(*arguments, ctypes.c_ulong(flags), None), f"mount {source} on {target}")


def mount_new(kind, target):
    target.mkdir(parents=True, exist_ok=True)
    mount(kind, target, kind)


def bind(source, target, read_only=False):
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        (target.mkdir if os.path.isdir(source) else target.touch)()
    mount(source, target, flags=BIND | RECURSIVE)
    if read_only:
        locked = os.statvfs(target).f_flag & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
        mount(source, target, flags=REMOUNT | BIND | READ_ONLY | locked)


def make_node(node, root):
    target = root / node["path"].lstrip("/")
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.mknod(target, stat.S_IFCHR, os.makedev(node["major"], node["minor"]))
        target.chmod(node["fileMode"])
    except PermissionError:  # as runc does
        bind(node.get("hostPath", node["path"]), target)


def apply_edits(edits, root):
    for node in edits.get("deviceNodes", ()):
        make_node(node, root)
    for entry in sorted(edits.get("mounts", ()), key=lambda m: m["containerPath"].count("/")):
        target = root / entry["containerPath"].lstrip("/")
        bind(entry["hostPath"], target, read_only="ro" in entry["options"])


def enter_empty_root(spec):
    root = Path(spec["root"])
    mount_new("tmpfs", root)
    for folder in ("tmp", "dev", "dev/shm"):
        mount_new("tmpfs", root / folder)
    mount_new("proc", root / "proc")
    bind("/sys", root / "sys", read_only=True)
    for name in ("null", "zero", "random", "urandom"):
        bind(f"/dev/{name}", root / "dev" / name)
    apply_edits(spec["edits"], root)
    os.chroot(root)
    os.chdir("/")
    if spec["uid"]:
        os.setgroups([])
        os.setgid(spec["uid"])
        os.setuid(spec["uid"])


def execute(spec):
    # Set last, as a change of UID clears it.
    libc.prctl(SET_PARENT_DEATH_SIGNAL, ctypes.c_ulong(signal.SIGKILL))
    variables = dict(entry.split("=", 1) for entry in spec["edits"].get("env", ()))
    os.execve(spec["command"][0], spec["command"], spec["env"] | variables)


def main(spec):
    os.umask(0o022)
    isolated = "root" in spec
    check(libc.unshare(NEW_MOUNTS | (NEW_IPC | NEW_PIDS if isolated else 0)), "make namespaces")
    mount("none", "/", flags=RECURSIVE | PRIVATE)
    if not isolated:
        apply_edits(spec["edits"], Path("/"))
        execute(spec)
    wait_end, go_end = os.pipe()
    if pid := os.fork():
        print(pid, flush=True)
        os.close(go_end)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    os.close(go_end)
    os.read(wait_end, 1)
    enter_empty_root(spec)
    return execute(spec)


if __name__ == "__main__":
    try:
        sys.exit(main(json.loads(sys.argv[1])))
    except OSError as error:
        sys.exit(str(error))
