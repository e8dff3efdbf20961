"""Running commands, and servers that cannot outlive the rig."""

import subprocess
from concurrent.futures import ThreadPoolExecutor


class CommandError(Exception):
    """A command failed. The text holds what it printed."""

    def __init__(self, name, result):
        self.result = result
        output = (result.stdout + result.stderr).strip()
        super().__init__(f"{name} exited with status {result.returncode}: {output}")


def run(argv, *, name, check=True, timeout_seconds=240, **options):
    """Run a command to its end, and return its CompletedProcess with text output."""
    if options.get("input") is None:
        options["stdin"] = subprocess.DEVNULL
    result = subprocess.run(
        ["setpriv", "--pdeathsig=KILL", *map(str, argv)],
        capture_output=True,
        text=True,
        errors="replace",
        timeout=timeout_seconds,
        **options,
    )
    if check and result.returncode:
        raise CommandError(name, result)
    return result


class Servers:
    """Named processes that log to `<folder>/<name>.log`, and die when this process does."""

    def __init__(self, folder):
        self._folder = folder
        self._running = {}
        # The kernel sends the death signal when the parent *thread* ends, so one lasting thread
        # starts them all.
        self._parent = ThreadPoolExecutor(1, thread_name_prefix="servers")

    def start(self, name, argv, env=None):
        with open(self._folder / f"{name}.log", "ab") as log:
            self._running[name] = self._parent.submit(
                subprocess.Popen,
                ["setpriv", "--pdeathsig=KILL", *map(str, argv)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self._folder,
                env=env,
                start_new_session=True,
            ).result()

    def pid(self, name):
        return self._running[name].pid

    def log(self, name):
        return (self._folder / f"{name}.log").read_text(errors="replace")

    def check(self):
        """Raise if a server has exited by itself."""
        for name, process in self._running.items():
            if process.poll() is not None:
                tail = "\n".join(self.log(name).splitlines()[-10:])
                raise RuntimeError(f"{name} exited with status {process.returncode}:\n{tail}")

    def stop(self, name):
        if process := self._running.pop(name, None):
            process.kill()
            process.wait()

    def close(self):
        for name in reversed(list(self._running)):
            self.stop(name)
        self._parent.shutdown()
