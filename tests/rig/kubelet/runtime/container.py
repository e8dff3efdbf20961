"""One run of one container."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path

from tests.rig.kubelet.runtime import launcher


class ContainerError(Exception):
    """A container cannot start. `reason` is the one that a real node shows in the pod's status."""

    def __init__(self, reason, message):
        self.reason = reason
        super().__init__(message)


@dataclass(kw_only=True)
class Sandbox:
    """The launcher's orders. The kubelet fills it in from the pod, and CDI then edits it."""

    argv: list
    env: dict
    mounts: dict  # path in the container -> (path on this machine, options)
    devices: dict = field(default_factory=dict)  # path in the container -> CDI device node
    cwd: str = "/"
    hostname: str = "pod"
    uid: int = 0
    gid: int = 0
    groups: list = field(default_factory=list)
    capabilities: list | None = None  # None: all of them
    no_new_privileges: bool = False
    read_only: bool = False
    host_pid: bool = False
    network: bool = False  # True: this machine's; False: only a loopback of its own


class Container:
    def __init__(self, sandbox, node_pid, scratch, log_file):
        self.sandbox = sandbox
        with open(log_file, "ab") as log:
            self._launcher, report = self._launch(
                {"node_pid": node_pid, "scratch": str(scratch)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        pid, _, error = report.partition("\n")
        if error or not pid.isdigit():
            self._launcher.wait()
            raise ContainerError("StartError", error or pid or "the launcher died")
        self.pid = int(pid)
        # The mount namespace tells which processes are ours, as a cgroup would. While it is held
        # open, no other can get its number.
        self._namespace = None
        with contextlib.suppress(OSError):
            self._namespace = os.open(f"/proc/{pid}/ns/mnt", os.O_RDONLY)

    def exit_code(self):
        """None while it runs. Once its first process has ended, the others are killed."""
        code = self._launcher.poll()
        if code is not None and self._namespace is not None:
            while self.processes():
                self.kill()
            os.close(self._namespace)
            self._namespace = None
        return code

    def close(self):
        self.kill()
        self._launcher.wait()
        self.exit_code()

    def processes(self):
        """Map the PID of each process, as this machine sees it, to its command line."""
        found = {}
        with contextlib.suppress(OSError, TypeError):
            ours = {f"mnt:[{os.fstat(self._namespace).st_ino}]"}
            if self._launcher.poll() is None:  # The supervisor moves to a namespace of its own.
                with contextlib.suppress(OSError):
                    ours.add(os.readlink(f"/proc/{self.pid}/ns/mnt"))
            for pid in filter(str.isdigit, os.listdir("/proc")):
                with contextlib.suppress(OSError):
                    if os.readlink(f"/proc/{pid}/ns/mnt") in ours:
                        command = Path(f"/proc/{pid}/cmdline").read_text(errors="replace")
                        found[int(pid)] = command.split("\0")[:-1]
        return found

    def kill(self):
        for pid in self.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def signal(self, number):
        if self._launcher.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def catches(self, number):
        with contextlib.suppress(OSError):
            for line in Path(f"/proc/{self.pid}/status").read_text().splitlines():
                if line.startswith("SigCgt:"):
                    return bool(int(line.split()[1], 16) >> (number - 1) & 1)
        return False

    def exec(self, argv, *, input="", timeout_seconds=60, **changes):
        """Run a command inside, as `kubectl exec` does. `changes` may hold `uid` or `env`."""
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        changes["env"] = {**self.sandbox.env, **changes.get("env", {})}
        orders = {"container_pid": self.pid, "argv": list(argv), **changes}
        process, error = self._launch(orders, text=True, errors="replace", **pipes)
        with process:
            try:
                stdout, stderr = process.communicate(input, timeout_seconds)
            except subprocess.TimeoutExpired:
                _kill_children(process.pid)
                return subprocess.CompletedProcess(argv, 124, "", "the command timed out")
        return subprocess.CompletedProcess(argv, process.returncode, stdout, stderr + error)

    def _launch(self, orders, **streams):
        reader, writer = os.pipe()
        orders = {**asdict(self.sandbox), **orders, "report": writer}
        with open(reader) as report:
            try:
                process = subprocess.Popen(
                    [sys.executable, "-IS", launcher.__file__],
                    env={"LAUNCH": json.dumps(orders)},
                    pass_fds=[writer],
                    start_new_session=True,
                    **streams,
                )
            finally:
                os.close(writer)
            return process, report.read()


def _kill_children(parent):
    for status in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError):
            if f"\nPPid:\t{parent}\n" in status.read_text():
                os.killpg(int(status.parent.name), signal.SIGKILL)
