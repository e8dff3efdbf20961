"""Reads what the daemon and its servers print."""

import re
import threading
from collections import deque
from collections.abc import Collection

from dra_driver.supervisor import log

TYPE_CHECKING = False  # spares the import of `typing`
if TYPE_CHECKING:
    from typing import IO

# Tenants can write to the daemon's log pipe, so no line is trusted to be short or printable.
_LONGEST_LINE = 1000
_PREFIX = re.compile(r"^\[[^\]]* (\w+) +(\d+)\] ")
_CHATTER = re.compile(
    r"Accepting connection|NEW UI|UI closed|User did not send valid credentials|Cmd:get_"
    r"|No default pinned memory limit|[\d.]+[MG]?$|(INITIALIZING|ACTIVE)$"
)


class Output:
    """Relays the lines to our log, but for those that every probe and query causes."""

    def __init__(self, stream: "IO[bytes]", own_commands: Collection[str]) -> None:
        self.defaults_changed = threading.Event()  # by a command that is not one of ours
        self._own_commands = own_commands
        self._recent: deque[str] = deque(maxlen=5)
        self._thread = threading.Thread(target=self._read, args=(stream,), daemon=True)
        self._thread.start()

    def finish(self, timeout_seconds: float) -> list[str]:
        """The last lines. Reading ends when the daemon and all its servers have exited."""
        self._thread.join(timeout_seconds)
        return list(self._recent.copy())

    def _read(self, stream: "IO[bytes]") -> None:
        with stream:
            while raw := stream.readline(_LONGEST_LINE):
                self._take(re.sub(r"[^ -~]", " ", raw.decode("ascii", "replace")).strip())

    def _take(self, line: str) -> None:
        prefix = _PREFIX.match(line)
        text = line[prefix.end() :] if prefix else line
        if not text or _CHATTER.match(text):
            return
        if not text.startswith("Cmd:"):
            self._recent.append(text)
        elif "set_default_" in text and text.removeprefix("Cmd:") not in self._own_commands:
            self.defaults_changed.set()
        log.info(text, source=f"{prefix[1]} {prefix[2]}" if prefix else "Control")
