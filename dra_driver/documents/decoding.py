"""From a file's bytes to its text, whichever editor or shell saved it."""

import codecs
import re

# UTF-32 comes first, as its little-endian mark begins with that of UTF-16.
_WIDE = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
_END_OF_FILE = "\x1a"  # appended by `copy a+b` on Windows


def decode(data: bytes) -> str:
    """Lines end in a plain newline. Raises UnicodeDecodeError for UTF-16 or 32 cut short."""
    if encoding := _wide_encoding(data):
        text = data.decode(encoding)
    else:
        try:
            text = data.decode()
        except UnicodeDecodeError:
            # Names and values in these files are ASCII, so the code page matters to comments only.
            text = data.removeprefix(codecs.BOM_UTF8).decode("cp1252", errors="replace")
    text = re.sub(r"\r+\n|\r", "\n", text)
    # Files that were joined with `cat` bring a byte-order mark each.
    return re.sub("(?m)^\ufeff+", "", text).rstrip(_END_OF_FILE)


def _wide_encoding(data: bytes) -> str | None:
    for encoding in _WIDE:
        if data.startswith("\ufeff".encode(encoding)):
            return encoding
    # With no mark, the zero bytes around a first ASCII character tell.
    zeros = "".join("x" if byte else "0" for byte in data[:4])
    return dict(zip(("x000", "000x", "x0x0", "0x0x"), _WIDE, strict=True)).get(zeros)
