"""Modules, their kernels, and launches."""

import ctypes
import math
from dataclasses import dataclass

import numpy as np

from tests.sim.driver import structs
from tests.sim.driver.allocation import allocation_table, create_device_region
from tests.sim.driver.api import entry
from tests.sim.driver.contexts import (
    DEFAULT_SHARED_BYTES,
    RESERVED_SHARED_BYTES,
    get_max_shared_bytes,
    get_max_threads_per_sm,
)
from tests.sim.driver.queues import lookup_stream
from tests.sim.driver.topology import Work
from tests.sim.errors import ApiError, Fault, Result, require
from tests.sim.library import read_array
from tests.sim.memory import round_up
from tests.sim.ptx.launch import Launch
from tests.sim.ptx.parser import parse_module
from tests.sim.ptx.program import get_program
from tests.sim.simulator import simulator

# The newest PTX version that each driver version supports.
_PTX_VERSIONS = {12000: (8, 0), 12010: (8, 1), 12020: (8, 2), 12030: (8, 3), 12040: (8, 4), 12050: (8, 5)}
_PTX_VERSIONS |= {12070: (8, 6), 12080: (8, 7), 12090: (8, 8), 13000: (9, 0)}
_REGISTERS_PER_THREAD = 64  # A conservative estimate: only ptxas has the real count.
_MAX_BLOCK_DIMS, _MAX_GRID_DIMS = (1024, 1024, 64), (2**31 - 1, 65535, 65535)
_MAX_DYNAMIC_SHARED_ATTRIBUTE, _CARVEOUT_ATTRIBUTE = 8, 9


class LoadedModule:
    def __init__(self, parsed, device):
        self.parsed = parsed
        self.device = device
        self.functions = {}
        self.regions = {}
        for name, variable in parsed.variables.items():
            if variable.space != "shared":
                region = self.regions[name] = create_device_region(device, variable.size)
                region.write(region.base, np.frombuffer(variable.initial.ljust(variable.size, b"\0"), np.uint8))
                allocation_table.regions.add(region)
        self.addresses = {name: region.base for name, region in self.regions.items()}


class Function:
    def __init__(self, module, source):
        self.module = module
        self.source = source
        try:
            self.program = get_program(module.parsed, source.name)
        except Fault as fault:
            raise ApiError(Result.INVALID_PTX, str(fault)) from None
        static_bytes = self.program.static_shared_bytes
        require(
            static_bytes <= DEFAULT_SHARED_BYTES, f"{static_bytes} bytes of static shared memory", Result.INVALID_PTX
        )
        limit = 32764 if module.parsed.version >= (8, 1) else 4352
        require(source.parameter_offsets[-1] <= limit, f"parameters over {limit} bytes", Result.INVALID_PTX)
        self.max_dynamic_shared = DEFAULT_SHARED_BYTES - static_bytes
        launch_bounds = source.directives.get("reqntid") or source.directives.get("maxntid")
        self.max_threads = math.prod(launch_bounds) if launch_bounds else 1024

    def get_max_blocks_per_sm(self, thread_count, dynamic_shared):
        if thread_count > self.max_threads or dynamic_shared > self.max_dynamic_shared:
            return 0
        thread_count = round_up(thread_count, 32)
        shared_bytes = round_up(self.program.static_shared_bytes + dynamic_shared + RESERVED_SHARED_BYTES, 128)
        register_limit = max(
            65536 // _REGISTERS_PER_THREAD // thread_count, *self.source.directives.get("minnctapersm", [1])
        )
        return min(
            32,
            get_max_threads_per_sm() // thread_count,
            register_limit,
            (get_max_shared_bytes() + 1024) // shared_bytes,
        )


@entry("cuModuleLoadData", "Pp")
@entry("cuModuleLoadDataEx", "Ppupp")
def _load_module(image, *options):
    require(image, "the image is null")
    require(ctypes.string_at(image, 4) != b"\x7fELF", "the simulator runs only PTX", Result.NO_BINARY_FOR_GPU)
    text = ctypes.string_at(image)
    require(b".version" in text, "the image is neither a cubin nor PTX", Result.INVALID_IMAGE)
    require(text.isascii(), "PTX must be ASCII", Result.INVALID_PTX)
    parsed, settings = parse_module(text.decode()), simulator.settings
    max_ptx_version = max(ptx for driver, ptx in _PTX_VERSIONS.items() if driver <= max(settings.driver_version, 12000))
    require(
        parsed.version <= max_ptx_version,
        f"this driver takes PTX up to {max_ptx_version}",
        Result.UNSUPPORTED_PTX_VERSION,
    )
    capability = settings.compute_capability
    is_compatible = parsed.target == capability if parsed.target_suffix else parsed.target <= capability
    require(
        is_compatible, f"PTX for sm_{parsed.target}{parsed.target_suffix} on sm_{capability}", Result.NO_BINARY_FOR_GPU
    )
    return simulator.handle(LoadedModule(parsed, simulator.current))


@entry("cuModuleUnload", "p")
def _unload_module(handle):
    """Work that is still queued, or in a graph, faults if it uses the module."""
    module = simulator.lookup(handle, LoadedModule)
    for value in (module, *module.functions.values()):
        simulator.release(value)
    for region in module.regions.values():
        simulator.memory.remove(region)
        allocation_table.regions.remove(region)


@entry("cuModuleGetFunction", "Ppp")
def _get_function(handle, name_address):
    module, name = simulator.lookup(handle, LoadedModule), ctypes.string_at(name_address).decode()
    source = module.parsed.functions.get(name)
    require(source is not None and source.is_entry, f"the module has no kernel {name}", Result.NOT_FOUND)
    if name not in module.functions:
        module.functions[name] = Function(module, source)
    return simulator.handle(module.functions[name])


@entry("cuModuleGetGlobal_v2", "PPpp")
def _get_global(handle, name_address):
    region = simulator.lookup(handle, LoadedModule).regions.get(ctypes.string_at(name_address).decode())
    require(region, "the module has no such variable", Result.NOT_FOUND)
    return region.base, region.size


@entry("cuFuncGetAttribute", "Iip")
def _get_function_attribute(attribute, handle):
    function = simulator.lookup(handle, Function)
    program, capability = function.program, simulator.settings.compute_capability
    values = {0: function.max_threads, 1: program.static_shared_bytes, 2: 0, 3: program.local_bytes}
    values |= {
        4: _REGISTERS_PER_THREAD,
        5: capability,
        6: capability,
        _MAX_DYNAMIC_SHARED_ATTRIBUTE: function.max_dynamic_shared,
    }
    require(attribute in values, f"the simulator has no function attribute {attribute}")
    return values[attribute]


@entry("cuFuncSetAttribute", "pii")
def _set_function_attribute(handle, attribute, value):
    function = simulator.lookup(handle, Function)
    if attribute == _MAX_DYNAMIC_SHARED_ATTRIBUTE:
        available_bytes = get_max_shared_bytes() - function.program.static_shared_bytes
        require(0 <= value <= available_bytes, f"at most {available_bytes} bytes of dynamic shared memory fit")
        function.max_dynamic_shared = value
    else:
        require(
            attribute == _CARVEOUT_ATTRIBUTE and -1 <= value <= 100, f"attribute {attribute} cannot be set to {value}"
        )


@entry("cuOccupancyMaxActiveBlocksPerMultiprocessor", "Ipip")
def _get_occupancy(handle, threads, dynamic_shared):
    require(threads > 0, "the block is empty")
    return simulator.lookup(handle, Function).get_max_blocks_per_sm(threads, dynamic_shared)


@dataclass(frozen=True, eq=False)
class Kernel(Work):
    function: Function
    grid: tuple
    block: tuple
    shared_bytes: int
    parameters: bytes
    cooperative: bool = False

    type = structs.NodeType.KERNEL
    is_launch = True

    def __post_init__(self):
        function, threads = self.function, math.prod(self.block)
        require(self.device is simulator.current, "the kernel belongs to another context", Result.INVALID_HANDLE)
        for shape, limits in ((self.grid, _MAX_GRID_DIMS), (self.block, _MAX_BLOCK_DIMS)):
            require(all(0 < n <= limit for n, limit in zip(shape, limits, strict=True)), f"bad dimensions {shape}")
        require(threads <= function.max_threads, f"{self.name} takes at most {function.max_threads} threads a block")
        if required := function.source.directives.get("reqntid"):
            require(self.block == (*required, 1, 1)[:3], f"{self.name} needs blocks of {required}")
        limit = function.max_dynamic_shared
        require(self.shared_bytes <= limit, f"{self.shared_bytes} bytes of dynamic shared memory; opted in to {limit}")
        if self.cooperative:
            max_resident_blocks = function.get_max_blocks_per_sm(threads, self.shared_bytes) * self.device.sm_count
            require(
                math.prod(self.grid) <= max_resident_blocks,
                f"at most {max_resident_blocks} blocks",
                Result.COOPERATIVE_LAUNCH_TOO_LARGE,
            )

    @property
    def name(self):
        return self.function.source.name

    @property
    def program(self):
        return self.function.program

    @property
    def device(self):
        return self.function.module.device

    @property
    def global_addresses(self):
        return self.function.module.addresses

    def run(self, execution):
        if not simulator.is_live(self.function):
            raise Fault(f"kernel {self.name} runs after its module was unloaded", Result.ILLEGAL_INSTRUCTION)
        simulator.begin_execution(self.name, self.device)

        def set_conditional(handle, value):
            if execution is None:
                raise Fault("cudaGraphSetConditional is called outside a graph")
            execution.set_value(handle, value)

        counters = simulator.counters
        counters.kernels += 1
        counters.kernel_names[self.name] += 1
        launch = Launch(self, simulator.memory, simulator.random, set_conditional, simulator.settings.count_sectors)
        launch.run()
        simulator.end_execution(self.name, self.device, int.from_bytes(self.parameters[-8:], "little"))
        if launch.sectors is not None:
            counters.sectors += launch.sectors.count_distinct()
            counters.sector_requests += launch.sectors.requests


def _pack_parameters(source, arguments, extra):
    *offsets, size = source.parameter_offsets
    require(not (arguments and extra), "give either kernelParams or extra")
    if extra:
        key, buffer, size_key, size_address = read_array(extra, 4)
        require((key, size_key) == (1, 2), "extra must hold BUFFER_POINTER, then BUFFER_SIZE")
        require(read_array(size_address, 1)[0] >= size, "the buffer is too small", Result.LAUNCH_OUT_OF_RESOURCES)
        return ctypes.string_at(buffer, size)
    require(arguments or not size, f"{source.name} has parameters")
    packed = bytearray(size)
    for offset, parameter, address in zip(offsets, source.parameters, read_array(arguments, len(offsets)), strict=True):
        require(address, f"the pointer to parameter {parameter.name} is null")
        packed[offset : offset + parameter.size] = ctypes.string_at(address, parameter.size)
    return bytes(packed)


def _create_kernel(handle, dimensions, shared_bytes, arguments, extra, cooperative=False):
    function = simulator.lookup(handle, Function)
    require(not (cooperative and extra), "a cooperative launch takes kernelParams, not extra")
    parameters = _pack_parameters(function.source, arguments, extra)
    return Kernel(function, tuple(dimensions[:3]), tuple(dimensions[3:]), shared_bytes, parameters, cooperative)


def _get_launch_dimensions(params):
    return [getattr(params, f"{level}_{axis}") for level in ("grid", "block") for axis in "xyz"]


def parse_kernel_params(address, cooperative=False):
    params = structs.KernelParams.from_address(address)
    dimensions = _get_launch_dimensions(params)
    return _create_kernel(params.function, dimensions, params.shared_bytes, params.arguments, params.extra, cooperative)


@entry("cuLaunchKernel", "puuuuuuuppp")
def _launch_kernel(handle, *rest):
    *dimensions, shared_bytes, stream, arguments, extra = rest
    lookup_stream(stream).submit(_create_kernel(handle, dimensions, shared_bytes, arguments, extra))


@entry("cuLaunchCooperativeKernel", "puuuuuuupp")
def _launch_cooperative(handle, *rest):
    *dimensions, shared_bytes, stream, arguments = rest
    lookup_stream(stream).submit(_create_kernel(handle, dimensions, shared_bytes, arguments, 0, cooperative=True))


@entry("cuLaunchKernelEx", "pppp")
def _launch_with_attributes(address, handle, arguments, extra):
    config = structs.LaunchConfig.from_address(address)
    cooperative = False
    for index in range(config.attribute_count):
        key, _, value = read_array(config.attributes + index * structs.LAUNCH_ATTRIBUTE_SIZE, 3, ctypes.c_int)
        if key == structs.COOPERATIVE_ATTRIBUTE:
            cooperative = bool(value)
        else:
            require(key in (0, structs.PRIORITY_ATTRIBUTE), f"launch attribute {key}", Result.NOT_SUPPORTED)
    kernel = _create_kernel(handle, _get_launch_dimensions(config), config.shared_bytes, arguments, extra, cooperative)
    lookup_stream(config.stream).submit(kernel)
