"""Work whose imports and garbage a supervisor should not keep for as long as its claim lives."""

import json
import os
import sys
from collections.abc import Callable

from dra_driver.supervisor.linux import die_with_parent

TYPE_CHECKING = False  # spares the import of `typing`
if TYPE_CHECKING:
    from typing import Any, BinaryIO, NoReturn


class NoAnswer(Exception):
    def __init__(self, status: int) -> None:
        self.status = status


def in_child(work: Callable[[], object]) -> "Any":
    """What `work` returns in a forked process, by way of JSON."""
    read_end, write_end = os.pipe()
    with open(read_end, "rb") as answers:
        with open(write_end, "wb") as answer:
            if (child := os.fork()) == 0:
                _answer_and_exit(work, answer)
        text = answers.read()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status or not text:
        raise NoAnswer(status)
    return json.loads(text)


def _answer_and_exit(work: Callable[[], object], answer: "BinaryIO") -> "NoReturn":
    status = 1
    try:
        die_with_parent()
        answer.write(json.dumps(work()).encode())
        answer.flush()
        status = 0
    except SystemExit as request:
        sys.stdout.flush()
        status = request.code if isinstance(request.code, int) else 1
    except Exception:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(status)
