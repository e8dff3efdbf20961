"""The demo's output."""

import os
import sys
import textwrap
import time

_STARTED = time.monotonic()


class DemoError(Exception):
    """The demo cannot go on. The text is for its user."""


def styled(text, code):
    return (
        f"\033[{code}m{text}\033[0m" if sys.stdout.isatty() and not os.getenv("NO_COLOR") else text
    )


def step(title):
    print(f"\n{styled(title, 1)} {styled(f'[{elapsed()}]', 2)}", flush=True)


def say(text, depth=1):
    print(textwrap.indent(text.rstrip(), "  " * depth), flush=True)


def table(rows, depth=1):
    rows = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        say("  ".join(map(str.ljust, row, widths)), depth)


def fail(error):
    print(f"\n{styled('Failed:', '1;31')} {error}", file=sys.stderr, flush=True)


def elapsed():
    return f"{time.monotonic() - _STARTED:.0f} s"
