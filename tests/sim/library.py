"""A native library whose entry points are Python functions."""

import ctypes
import functools
import traceback
from dataclasses import dataclass

from tests.sim.control import log_message
from tests.sim.elf import load_library
from tests.sim.errors import STICKY_ERROR_CODES, ApiError, Fault
from tests.sim.simulator import simulator


class Bytes128(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_uint8 * 128),)


_CTYPES_BY_LETTER = {
    "b": Bytes128,
    "p": ctypes.c_size_t,
    "l": ctypes.c_int64,
    "i": ctypes.c_int,
    "u": ctypes.c_uint,
    "f": ctypes.c_float,
}


def read_array(address, count, ctype=ctypes.c_size_t):
    return list((ctype * count).from_address(address)) if count else []


def write_value(address, value, ctype=ctypes.c_size_t):
    ctype.from_address(address).value = value


@functools.cache
def _get_string_buffer(text):
    return ctypes.create_string_buffer(text.encode())


def intern_c_string(text):
    """Returns the address of a C string that is never freed."""
    return ctypes.addressof(_get_string_buffer(text))


@dataclass
class EntryPoint:
    name: str
    symbol: str
    version: int
    callback: object

    @property
    def address(self):
        return ctypes.cast(self.callback, ctypes.c_void_p).value


class Library:
    def __init__(self, soname, internal_error, translate=int):
        """`translate` maps a driver error raised in one of this library's calls to the library's own status code."""
        self.soname = soname
        self.internal_error = internal_error
        self.translate = translate
        self.entries = []

    def entry(self, symbol, signature, *, name=None, version=0, check=None, returns=ctypes.c_int):
        """Exports a function. It raises ApiError to return an error; `check` runs before it.

        `signature` has a letter for each C parameter: p (pointer, handle or size), l (int64), i, u, f, or b (128 bytes
        by value). A capital letter is a pointer to an output of that type: the function does not receive it, and
        returns the outputs in order. With `returns`, the function's return value is that of the C function.
        """
        name = name or symbol
        inputs = [index for index, letter in enumerate(signature) if letter.islower()]
        outputs = [
            (index, _CTYPES_BY_LETTER[letter.lower()]) for index, letter in enumerate(signature) if letter.isupper()
        ]
        prototype = ctypes.CFUNCTYPE(returns, *(_CTYPES_BY_LETTER.get(letter, ctypes.c_size_t) for letter in signature))

        def export(function):
            def call(arguments):
                simulator.counters.calls[name] += 1
                device = simulator.current
                if injection := simulator.claim(("error",), name, device):
                    code = int(injection.value)
                    if code in STICKY_ERROR_CODES and device is not None:
                        device.fail(Fault(f"injected fault in {name}", code))
                    simulator.reasons[code] = f"injected error in {name}"
                    return code
                if check is not None:
                    check()
                results = function(*(arguments[index] for index in inputs))
                if returns is not ctypes.c_int:
                    return results
                if outputs:
                    for (index, ctype), value in zip(outputs, results if outputs[1:] else [results], strict=True):
                        if arguments[index]:
                            write_value(arguments[index], value, ctype)
                return 0

            self.entries.append(
                EntryPoint(
                    name,
                    symbol,
                    version,
                    prototype(lambda *c_arguments: self._call_catching_errors(name, call, c_arguments)),
                )
            )
            return function

        return export

    def _call_catching_errors(self, name, call, arguments):
        try:
            return call(arguments)
        except (ApiError, Fault) as error:
            code = self.translate(error.code)
            simulator.reasons[code] = f"{name}: {error}" if isinstance(error, ApiError) else str(error)
            return code
        except BaseException:
            # An exception cannot propagate through the C caller.
            log_message(f"internal error in {name}\n{traceback.format_exc()}")
            return self.internal_error

    def load(self):
        load_library(self.soname, {entry.symbol: entry.address for entry in self.entries})
