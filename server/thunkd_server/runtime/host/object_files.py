"""Merges relocatable ELF objects into one, as `ld -r` does.

The JIT linker gives each object its own pages and mappings, and a process has only `vm.max_map_count` mappings.
Relocations are moved but not interpreted, so this serves every 64-bit little-endian architecture that uses RELA.
"""

import struct
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

_FILE_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
_SECTION_HEADER = struct.Struct("<IIQQQQIIQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_RELOCATION = struct.Struct("<QIIq")  # offset, type, symbol index, addend

_MAGIC = b"\x7fELF\x02\x01"
_SHT_PROGBITS, _SHT_SYMTAB, _SHT_STRTAB, _SHT_RELA, _SHT_NOBITS = 1, 2, 3, 4, 8
_SHF_WRITE, _SHF_ALLOC, _SHF_EXECINSTR = 1, 2, 4
_SHN_UNDEF, _SHN_ABS = 0, 0xFFF1
_STB_LOCAL, _STB_WEAK = 0, 2
_TEXT_INDEX, _DATA_INDEX, _SYMBOL_TABLE_INDEX, _STRING_TABLE_INDEX = 1, 2, 3, 4


class _SectionHeader(NamedTuple):
    name: int = 0
    type: int = 0
    flags: int = 0
    address: int = 0
    offset: int = 0
    size: int = 0
    link: int = 0
    info: int = 0
    alignment: int = 1
    entry_size: int = 0


@dataclass(eq=False, slots=True)
class _Symbol:
    name: bytes
    info: int
    other: int
    section_index: int
    value: int
    size: int


@dataclass
class _OutputSection:
    name: bytes
    flags: int
    alignment: int = 1
    data: bytearray = field(default_factory=bytearray)
    relocations: list[tuple[int, int, _Symbol, int]] = field(default_factory=list)

    def append_data(self, data: bytes, alignment: int) -> int:
        """Returns the offset of `data` in this section."""
        self.alignment = max(self.alignment, alignment)
        self.data += bytes(-len(self.data) % max(alignment, 1))
        self.data += data
        return len(self.data) - len(data)


def merge_objects(images: Iterable[bytes]) -> bytes:
    """Raises ValueError if an image is malformed, or if two define the same symbol."""
    merger = _Merger()
    try:
        for image in images:
            merger.add_object(bytes(image))
    except (struct.error, LookupError) as error:
        raise ValueError(f"an object file is malformed ({error!r})") from None
    return merger.serialize()


def _read_string(image: bytes, offset: int) -> bytes:
    return image[offset : image.index(0, offset)]


class _Merger:
    def __init__(self) -> None:
        self._first_header: tuple[object, ...] = ()
        self._sections = {
            _TEXT_INDEX: _OutputSection(b".text", _SHF_ALLOC | _SHF_EXECINSTR),  # read-only data too
            _DATA_INDEX: _OutputSection(b".data", _SHF_ALLOC | _SHF_WRITE),
        }
        self._local_symbols: list[_Symbol] = []
        self._global_symbols: dict[bytes, _Symbol] = {}

    def add_object(self, image: bytes) -> None:
        if not image.startswith(_MAGIC):
            raise ValueError("an object file is not 64-bit little-endian ELF")
        file_header = _FILE_HEADER.unpack_from(image)
        self._first_header = self._first_header or file_header
        table_offset, section_count, names_index = file_header[6], file_header[12], file_header[13]
        table = image[table_offset : table_offset + section_count * _SECTION_HEADER.size]
        headers = list(map(_SectionHeader._make, _SECTION_HEADER.iter_unpack(table)))

        locations: dict[int, tuple[int, int]] = {}  # by input section: the output section's index, and an offset
        for index, header in enumerate(headers):
            name = _read_string(image, headers[names_index].offset + header.name)
            if header.flags & _SHF_ALLOC and name != b".eh_frame":  # nothing unwinds through generated code
                is_writable = header.flags & _SHF_WRITE and not name.startswith(b".data.rel.ro")
                output_index = _DATA_INDEX if is_writable else _TEXT_INDEX
                is_zeroed = header.type == _SHT_NOBITS
                data = bytes(header.size) if is_zeroed else image[header.offset : header.offset + header.size]
                locations[index] = output_index, self._sections[output_index].append_data(data, header.alignment)

        symbols: dict[int, _Symbol] = {}
        for header in headers:
            if header.type == _SHT_SYMTAB:
                symbols = self._add_symbols(image, header, headers[header.link].offset, locations)
        for header in headers:
            if header.type == _SHT_RELA and header.info in locations:
                output_index, base = locations[header.info]
                entries = _RELOCATION.iter_unpack(image[header.offset : header.offset + header.size])
                self._sections[output_index].relocations += [
                    (base + offset, kind, symbols[symbol_index], addend)
                    for offset, kind, symbol_index, addend in entries
                ]

    def _add_symbols(
        self, image: bytes, table: _SectionHeader, names_offset: int, locations: dict[int, tuple[int, int]]
    ) -> dict[int, _Symbol]:
        """Returns the merged symbols by their indices in `table`."""
        symbols: dict[int, _Symbol] = {}
        entries = _SYMBOL.iter_unpack(image[table.offset : table.offset + table.size])
        for index, (name_offset, info, other, section_index, value, size) in enumerate(entries):
            if info >> 4 == _STB_LOCAL:
                if section_index in locations:
                    output_index, base = locations[section_index]
                    # Unnamed and untyped, since local names repeat and a section symbol cannot have an offset.
                    symbols[index] = _Symbol(b"", 0, 0, output_index, base + value, 0)
                    self._local_symbols.append(symbols[index])
                continue
            if section_index not in (_SHN_UNDEF, _SHN_ABS):
                section_index, base = locations[section_index]
                value += base
            name = _read_string(image, names_offset + name_offset)
            symbols[index] = self._resolve_global(_Symbol(name, info, other, section_index, value, size))
        return symbols

    def _resolve_global(self, symbol: _Symbol) -> _Symbol:
        merged = self._global_symbols.setdefault(symbol.name, symbol)
        if merged is symbol or symbol.section_index == _SHN_UNDEF:
            return merged
        if merged.section_index == _SHN_UNDEF or merged.info >> 4 == _STB_WEAK:
            merged.info, merged.other, merged.size = symbol.info, symbol.other, symbol.size
            merged.section_index, merged.value = symbol.section_index, symbol.value
        elif symbol.info >> 4 != _STB_WEAK:
            raise ValueError(f"the symbol {symbol.name.decode(errors='replace')} is defined twice")
        return merged

    def serialize(self) -> bytes:
        if not self._first_header:
            raise ValueError("there is no object file")
        strings, image, headers = bytearray(1), bytearray(_FILE_HEADER.size), [_SectionHeader()]

        def add_string(text: bytes) -> int:
            if not text:
                return 0
            strings.extend(text + b"\0")
            return len(strings) - len(text) - 1

        def add_section(name_offset: int, data: bytes | bytearray, **fields: int) -> None:
            image.extend(bytes(-len(image) % 8))
            headers.append(_SectionHeader(name_offset, offset=len(image), size=len(data), **fields))
            image.extend(data)

        symbols = [*self._local_symbols, *self._global_symbols.values()]
        symbol_indices = {symbol: index for index, symbol in enumerate(symbols, 1)}
        symbol_table = bytes(_SYMBOL.size) + b"".join(
            _SYMBOL.pack(
                add_string(symbol.name), symbol.info, symbol.other, symbol.section_index, symbol.value, symbol.size
            )
            for symbol in symbols
        )
        for section in self._sections.values():
            attributes = {"type": _SHT_PROGBITS, "flags": section.flags, "alignment": section.alignment}
            add_section(add_string(section.name), section.data, **attributes)
        relocation_names = [add_string(b".rela" + section.name) for section in self._sections.values()]
        add_section(
            add_string(b".symtab"),
            symbol_table,
            type=_SHT_SYMTAB,
            link=_STRING_TABLE_INDEX,
            info=1 + len(self._local_symbols),
            entry_size=_SYMBOL.size,
        )
        add_section(add_string(b".strtab"), strings, type=_SHT_STRTAB)
        for name_offset, (index, section) in zip(relocation_names, self._sections.items(), strict=True):
            table = b"".join(
                _RELOCATION.pack(offset, kind, symbol_indices[symbol], addend)
                for offset, kind, symbol, addend in section.relocations
            )
            add_section(
                name_offset, table, type=_SHT_RELA, link=_SYMBOL_TABLE_INDEX, info=index, entry_size=_RELOCATION.size
            )

        image.extend(bytes(-len(image) % 8))
        file_header = list(self._first_header)
        file_header[6], file_header[12], file_header[13] = len(image), len(headers), _STRING_TABLE_INDEX
        _FILE_HEADER.pack_into(image, 0, *file_header)
        return bytes(image) + b"".join(_SECTION_HEADER.pack(*header) for header in headers)
