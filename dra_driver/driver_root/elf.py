"""The few facts that a loader reads from an ELF file before it maps it."""

import os
import struct
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

_MAGIC = b"\x7fELF"
_64_BIT_LITTLE_ENDIAN = b"\x02\x01"
_MACHINES = {21: "ppc64le", 62: "x86_64", 183: "aarch64"}  # as uname spells them
_HEADER = struct.Struct("<18xH12xQ14xHH6x")  # machine; offset, entry size and count of segments
_SEGMENT = struct.Struct("<I4xQQ8xQ16x")
_DYNAMIC_ENTRY = struct.Struct("<qQ")
_PT_LOAD, _PT_DYNAMIC, _PT_INTERP = 1, 2, 3
_DT_NULL, _DT_STRTAB, _DT_SONAME, _DT_RPATH, _DT_RUNPATH = 0, 5, 14, 15, 29
_MOST_BYTES = 1 << 16


@dataclass(frozen=True)
class Elf:
    machine: str | None  # None: one that NVIDIA's driver does not run on, or 32-bit
    soname: str | None = None
    interpreter: str | None = None
    run_path: tuple[str, ...] = ()


class _Segment(NamedTuple):
    kind: int
    offset: int
    address: int
    size: int


def read_elf(path: str) -> Elf | None:
    """None for a file that is unreadable, is not ELF, or is cut short, as while being copied."""
    try:
        with open(path, "rb") as file:
            return _parse(file)
    except (OSError, ValueError, OverflowError, struct.error):
        return None


def _parse(file: BinaryIO) -> Elf | None:
    header = file.read(_HEADER.size)
    if not header.startswith(_MAGIC):
        return None
    machine, table_offset, entry_size, count = _HEADER.unpack(header)
    if header[4:6] != _64_BIT_LITTLE_ENDIAN:
        return Elf(machine=None)
    table = _read(file, table_offset, count * _SEGMENT.size)
    if entry_size != _SEGMENT.size or len(table) != count * _SEGMENT.size:
        return None
    segments = [_Segment(*fields) for fields in _SEGMENT.iter_unpack(table)]
    file_size = file.seek(0, os.SEEK_END)
    if any(s.size and s.offset + s.size > file_size for s in segments):
        return None
    strings = _dynamic_strings(file, segments)
    run_path = strings.get(_DT_RUNPATH) or strings.get(_DT_RPATH) or ""
    return Elf(
        machine=_MACHINES.get(machine),
        soname=strings.get(_DT_SONAME),
        interpreter=next((_string(file, s.offset) for s in segments if s.kind == _PT_INTERP), None),
        run_path=tuple(filter(None, run_path.split(":"))),
    )


def _dynamic_strings(file: BinaryIO, segments: list[_Segment]) -> dict[int, str]:
    dynamic = next((s for s in segments if s.kind == _PT_DYNAMIC), None)
    if dynamic is None:
        return {}
    values = {}
    for tag, value in _DYNAMIC_ENTRY.iter_unpack(_read(file, dynamic.offset, dynamic.size)):
        if tag == _DT_NULL:
            break
        values[tag] = value
    # The string table is named by its address in memory, not by its place in the file.
    address = values.get(_DT_STRTAB, -1)
    for segment in segments:
        if segment.kind == _PT_LOAD and 0 <= address - segment.address < segment.size:
            table = segment.offset + address - segment.address
            tags = values.keys() & {_DT_SONAME, _DT_RPATH, _DT_RUNPATH}
            return {tag: _string(file, table + values[tag]) for tag in tags}
    return {}


def _read(file: BinaryIO, offset: int, size: int) -> bytes:
    file.seek(offset)
    return file.read(min(size, _MOST_BYTES))


def _string(file: BinaryIO, offset: int) -> str:
    return _read(file, offset, 8192).partition(b"\0")[0].decode(errors="replace")
