"""Blank the kernels that a library has for other cards. The file keeps its size, but zeros compress to nothing.

A library's section `.nv_fatbin` is a row of containers, one for each source file. Each has an entry for each
architecture: machine code, or PTX that the driver can compile.
"""

import mmap
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_CONTAINER = struct.Struct("<IHHQ")  # magic number, version, bytes of this header, bytes of the entries
_CONTAINER_MAGIC = 0xBA55ED50
_ENTRY = struct.Struct("<HHIQ12xI")  # kind, version, bytes of its header, bytes of its code, architecture
_PTX = 1
_ALIGNMENT = 8


class _Entry(NamedTuple):
    start: int
    size: int
    is_ptx: bool
    architecture: int  # such as 90


def keep_kernels_for(library: Path, architecture: int) -> None:
    """Rewrite the library in place, so that it has only what a card of this compute capability would load."""
    with library.open("r+b") as file, mmap.mmap(file.fileno(), 0) as data:
        sections = dict(_sections(data))
        relocatable = sections.get("__nv_relfatbin")  # only a linker reads it
        if relocatable:
            data[relocatable.start : relocatable.stop] = bytes(len(relocatable))
        containers = dict(_containers(data, sections.get(".nv_fatbin", range(0))))
        # A container may not be empty. One with nothing for this card gets the least entry that the card passes over.
        all_entries = [entry for entries in containers.values() for entry in entries]
        foreign = [entry for entry in all_entries if not _loaded([entry], architecture)]
        filler = _joined(data, sorted(foreign, key=lambda entry: entry.size)[:1])
        for start, entries in containers.items():
            magic, version, header_size, size = _CONTAINER.unpack_from(data, start)
            kept = _joined(data, _loaded(entries, architecture)) or filler
            if len(kept) > size:
                continue
            data[start + header_size : start + header_size + size] = kept.ljust(size, b"\0")
            _CONTAINER.pack_into(data, start, magic, version, header_size, len(kept))


def _loaded(entries: list[_Entry], architecture: int) -> list[_Entry]:
    """Return the machine code that the card can run, which is of its own major version, or else the PTX."""
    older = [entry for entry in entries if entry.architecture <= architecture]
    machine_code = [entry for entry in older if not entry.is_ptx and entry.architecture // 10 == architecture // 10]
    return machine_code or [entry for entry in older if entry.is_ptx]


def _joined(data: mmap.mmap, entries: list[_Entry]) -> bytes:
    return b"".join(data[entry.start : entry.start + entry.size] for entry in entries)


def _sections(data: mmap.mmap) -> Iterator[tuple[str, range]]:
    """Yield the name and the bytes' places of each section of a 64-bit ELF file."""
    table, row_size, count, names_index = struct.unpack_from("<Q10xHHH", data, 0x28)
    rows = [struct.unpack_from("<I20xQQ", data, table + index * row_size) for index in range(count)]
    names = rows[names_index][1]
    for name_offset, start, size in rows:
        name = data[names + name_offset : data.find(b"\0", names + name_offset)]
        yield name.decode(), range(start, start + size)


def _containers(data: mmap.mmap, section: range) -> Iterator[tuple[int, list[_Entry]]]:
    start = section.start
    while start + _CONTAINER.size <= section.stop:
        magic, _, header_size, size = _CONTAINER.unpack_from(data, start)
        if magic != _CONTAINER_MAGIC:  # padding
            start += _ALIGNMENT
            continue
        entries = []
        place = start + header_size
        stop = place + size
        while place < stop:
            kind, _, entry_header_size, code_size, architecture = _ENTRY.unpack_from(data, place)
            entries.append(_Entry(place, entry_header_size + code_size, kind == _PTX, architecture))
            place += entries[-1].size
        yield start, entries
        start = stop
