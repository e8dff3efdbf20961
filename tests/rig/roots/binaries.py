"""Writers of the binary formats that a driver root holds: ELF files and ld.so.cache."""

import struct

MACHINES = {"x86_64": 62, "aarch64": 183, "i386": 3, "arm": 40}
PT_LOAD, PT_DYNAMIC, PT_INTERP, PT_GNU_STACK = 1, 2, 3, 0x6474E551
DT_HASH, DT_STRTAB, DT_SYMTAB, DT_STRSZ, DT_SYMENT, DT_SONAME, DT_RUNPATH = 4, 5, 6, 10, 11, 14, 29
SEGMENT = struct.Struct("<IIQQQQQQ")


def elf(machine, soname=None, run_path=None, interpreter=None):
    """A shared object with no code, which a real loader loads. A 32-bit one is only a header."""
    if machine in ("i386", "arm"):
        return struct.pack("<4s3B9xHH", b"\x7fELF", 1, 1, 1, 3, MACHINES[machine]).ljust(128, b"\0")
    strings, entries = b"\0", []
    for tag, text in ((DT_SONAME, soname), (DT_RUNPATH, run_path)):
        if text:
            entries.append((tag, len(strings)))
            strings += text.encode() + b"\0"
    loader = (interpreter or "").encode() + b"\0"
    dynamic_at, hash_at, symbols_at, strings_at = 320, 448, 464, 488
    loader_at = strings_at + len(strings)
    size = loader_at + len(loader)
    base = 0x10000  # as in real files, an address is not a file offset
    entries += [
        (DT_HASH, base + hash_at),
        (DT_SYMTAB, base + symbols_at),
        (DT_SYMENT, 24),
        (DT_STRTAB, base + strings_at),
        (DT_STRSZ, len(strings)),
    ]

    def segment(kind, offset, length, alignment):
        return SEGMENT.pack(kind, 6, offset, base + offset, 0, length, length, alignment)

    segments = [segment(PT_INTERP, loader_at, len(loader), 1)] if interpreter else []
    segments += [
        segment(PT_LOAD, 0, size, base),
        segment(PT_DYNAMIC, dynamic_at, hash_at - dynamic_at, 8),
        segment(PT_GNU_STACK, 0, 0, 16),
    ]
    header = struct.pack("<4s3B9xHHI", b"\x7fELF", 2, 1, 1, 3, MACHINES[machine], 1)
    header += struct.pack("<QQQI6H", 0, 64, 0, 0, 64, SEGMENT.size, len(segments), 64, 0, 0)
    image = (header + b"".join(segments)).ljust(dynamic_at, b"\0")
    image = (image + b"".join(struct.pack("<qQ", *entry) for entry in entries)).ljust(
        hash_at, b"\0"
    )
    return (image + struct.pack("<II", 1, 1)).ljust(strings_at, b"\0") + strings + loader


def with_interpreter(program, interpreter):
    """The bytes of a real program, changed to start on another loader."""
    image = bytearray(program)
    (table,), (count,) = struct.unpack_from("<Q", image, 32), struct.unpack_from("<H", image, 56)
    path = interpreter.encode() + b"\0"
    for offset in range(table, table + count * SEGMENT.size, SEGMENT.size):
        if SEGMENT.unpack_from(image, offset)[0] == PT_INTERP:
            struct.pack_into("<Q", image, offset + 8, len(image))
            struct.pack_into("<Q", image, offset + 32, len(path))
    return bytes(image) + path


def ld_so_cache(paths, form="new"):
    """A cache that lists these absolute paths. `form` is as for `ldconfig --format`."""
    strings, entries = b"", []
    for path in paths:
        entries.append((len(strings) + path.rindex("/") + 1, len(strings)))
        strings += path.encode() + b"\0"
    count = len(entries)
    new_size = 0 if form == "old" else 48 + 24 * count
    new = struct.pack("<20sIIB19x", b"glibc-ld.so.cache1.1", count, len(strings), 2) + b"".join(
        struct.pack("<iII12x", 0x303, new_size + name, new_size + path) for name, path in entries
    )
    if form == "new":
        return new + strings
    padding = 0 if form == "old" else -(16 + 12 * count) % 8
    start = padding + new_size
    old = struct.pack("<12sI", b"ld.so-1.7.0", count) + b"".join(
        struct.pack("<iII", 0x303, start + name, start + path) for name, path in entries
    )
    return old + (b"" if form == "old" else bytes(padding) + new) + strings
