"""Loads a shared library that holds no code: each of its symbols is the absolute address of a ctypes callback."""

import ctypes
import struct
import sys
import tempfile
from pathlib import Path

_PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK, _READ_WRITE = 1, 2, 0x6474E551, 6
_DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_SYMENT, _DT_SONAME = 4, 5, 6, 10, 11, 14
_GLOBAL_FUNCTION, _SHN_ABS, _ET_DYN = 0x12, 0xFFF1, 3
_HEADER, _SEGMENT, _SYMBOL, _DYNAMIC = map(struct.Struct, ("<16sHHIQQQIHHHHHH", "<IIQQQQQQ", "<IBBHQQ", "<qQ"))


def _build_elf_image(soname, addresses):
    strings = b"\0" + soname.encode() + b"\0"
    symbols = bytes(_SYMBOL.size)
    for name, address in addresses.items():
        symbols += _SYMBOL.pack(len(strings), _GLOBAL_FUNCTION, 0, _SHN_ABS, address, 0)
        strings += name.encode() + b"\0"
    symbol_count = len(addresses)
    # One hash bucket, whose chain links all the symbols in descending order.
    hash_table = struct.pack(f"<{symbol_count + 4}I", 1, symbol_count + 1, symbol_count, 0, *range(symbol_count))

    dynamic_offset, dynamic_size = _HEADER.size + 3 * _SEGMENT.size, 7 * _DYNAMIC.size
    symbols_offset = dynamic_offset + dynamic_size
    hash_offset = symbols_offset + len(symbols)
    strings_offset = hash_offset + len(hash_table)
    size = strings_offset + len(strings)
    tags = {_DT_SONAME: 1, _DT_HASH: hash_offset, _DT_STRTAB: strings_offset, _DT_STRSZ: len(strings)}
    tags |= {_DT_SYMTAB: symbols_offset, _DT_SYMENT: _SYMBOL.size, 0: 0}

    with open(sys.executable, "rb") as interpreter:
        identity, _, machine, *_ = _HEADER.unpack(interpreter.read(_HEADER.size))
    headers = [
        _HEADER.pack(identity, _ET_DYN, machine, 1, 0, _HEADER.size, 0, 0, _HEADER.size, _SEGMENT.size, 3, 0, 0, 0),
        _SEGMENT.pack(_PT_LOAD, _READ_WRITE, 0, 0, 0, size, size, 0x10000),
        _SEGMENT.pack(
            _PT_DYNAMIC, _READ_WRITE, dynamic_offset, dynamic_offset, dynamic_offset, dynamic_size, dynamic_size, 8
        ),
        _SEGMENT.pack(_PT_GNU_STACK, _READ_WRITE, 0, 0, 0, 0, 0, 16),
        *(_DYNAMIC.pack(*tag) for tag in tags.items()),
    ]
    return b"".join([*headers, symbols, hash_table, strings])


def load_library(soname, addresses):
    """Makes every later dlopen of `soname` in this process resolve to the symbols in `addresses`."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, soname)
        path.write_bytes(_build_elf_image(soname, addresses))
        return ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
