"""Names a place in an ELF binary."""

import bisect
import contextlib
import ctypes
import functools
import os
import stat
from typing import Any, NamedTuple


class Symbol(NamedTuple):
    """What is known of a place, and why the rest is not."""

    name: str | None = None
    offset: int | None = None  # into the function
    source: str | None = None
    unknown: str | None = None


def unread(path: str, address: int) -> Symbol:
    """In place of `symbol_at` for a remote client, which may not choose what we read."""
    return Symbol(unknown="a remote client's binaries are not read; try addr2line on its host")


def symbol_at(binary: str, address: int) -> Symbol:
    """Blocks. A binary's table is read once for as long as the file is the same."""
    try:
        info = os.stat(binary)
    except (OSError, ValueError):
        return Symbol(unknown=f"the binary {binary!r} is missing")
    if not stat.S_ISREG(info.st_mode):
        return Symbol(unknown=f"the binary {binary!r} is not a file")
    return _symbol_at(binary, (info.st_mtime_ns, info.st_size), address)


@functools.lru_cache(maxsize=4096)
def _symbol_at(binary: str, version: object, address: int) -> Symbol:
    try:
        functions = _functions(binary, version)
    except Exception:  # pyelftools raises many kinds on a damaged file
        return Symbol(unknown=f"the binary {binary!r} cannot be read as ELF")
    at = bisect.bisect_right(functions, address, key=lambda each: each[0])
    if not at or address >= functions[at - 1][0] + functions[at - 1][1]:
        return Symbol(unknown=f"{binary!r} has no symbol at {address:#x}; it may be stripped")
    start, _, name = functions[at - 1]
    source = None
    with contextlib.suppress(Exception):
        source = _source(binary, address)
    return Symbol(_demangled(name), address - start, source)


@functools.lru_cache(maxsize=32)
def _functions(binary: str, version: object) -> list[tuple[int, int, str]]:
    from elftools.elf.elffile import ELFFile  # only here: it adds 60 ms to a start

    with open(binary, "rb") as file:
        elf: Any = ELFFile(file)
        tables = [
            each for each in elf.iter_sections() if each["sh_type"] in ("SHT_SYMTAB", "SHT_DYNSYM")
        ]
        return sorted(
            (each["st_value"], each["st_size"], each.name)
            for table in tables
            for each in table.iter_symbols()
            if each["st_info"]["type"] == "STT_FUNC" and each["st_size"]
        )


def _source(binary: str, address: int) -> str | None:
    from elftools.elf.elffile import ELFFile

    with open(binary, "rb") as file:
        dwarf: Any = ELFFile(file).get_dwarf_info()
        ranges = dwarf.get_aranges()
        offset = ranges and ranges.cu_offset_at_addr(address)
        for unit in dwarf.iter_CUs() if offset is None else [dwarf.get_CU_at(offset)]:
            program, before = dwarf.line_program_for_CU(unit), None
            for state in (
                (each.state for each in program.get_entries() if each.state) if program else ()
            ):
                if before is not None and before.address <= address < state.address:
                    first = int(program["version"] < 5)  # from which its lists count
                    entry = program["file_entry"][before.file - first]
                    folder = (
                        program["include_directory"][entry.dir_index - first]
                        if entry.dir_index >= first
                        else b""
                    )
                    return f"{os.fsdecode(os.path.join(folder, entry.name))}:{before.line}"
                before = None if state.end_sequence else state
    return None


def _demangled(name: str) -> str:
    with contextlib.suppress(OSError, AttributeError):
        library = ctypes.CDLL("libstdc++.so.6")
        demangle = library["__cxa_demangle"]
        demangle.restype = ctypes.c_void_p
        if name.startswith("_Z") and (text := demangle(name.encode(), None, None, None)):
            name = ctypes.string_at(text).decode(errors="replace")
            library.free(ctypes.c_void_p(text))
    return name
