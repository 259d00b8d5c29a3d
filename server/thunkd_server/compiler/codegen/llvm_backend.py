"""LLVM text to machine code: PTX and a cubin for a GPU, an object file for the host."""

import functools
import re

import llvmlite.binding as llvm
from cuda import pathfinder
from cuda.bindings import nvjitlink

from thunkd.errors import InternalError
from thunkd_server.executable.executable import KernelBinary
from thunkd_server.executable.target import Target

_GPU_TRIPLE = "nvptx64-nvidia-cuda"


@functools.cache
def _get_target_machine(target: Target, opt_level: int = 2) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    if target.is_gpu:
        return llvm.Target.from_triple(_GPU_TRIPLE).create_target_machine(target.name, "+ptx88", opt=2)
    features = ",".join("+" + feature for feature in target.features)
    return llvm.Target.from_triple(target.triple).create_target_machine(target.cpu, features, opt_level, "pic", "small")


def _parse_module(text: str, target: Target) -> llvm.ModuleRef:
    machine = _get_target_machine(target)
    header = f'target triple = "{machine.triple}"\ntarget datalayout = "{machine.target_data}"\n'
    try:
        module = llvm.parse_assembly(header + text, llvm.create_context())
        module.verify()
    except RuntimeError as error:
        raise InternalError(f"generated LLVM IR is invalid: {error}") from error
    return module


@functools.cache
def _load_libdevice() -> llvm.ModuleRef:
    with open(pathfinder.find_bitcode_lib("device"), "rb") as file:
        return llvm.parse_bitcode(file.read(), llvm.create_context())


@functools.cache
def _extract_libdevice_function(name: str, target: Target) -> bytes:
    """Returns optimized bitcode for the libdevice function `name` and its callees.

    Linking all of libdevice is far slower.
    """
    module, machine = _load_libdevice().clone(), _get_target_machine(target)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    for function in module.functions:
        if not function.is_declaration and function.name != name:
            function.linkage = "internal"
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2))
    dce_passes = llvm.create_new_module_pass_manager()
    dce_passes.add_global_dead_code_eliminate_pass()
    dce_passes.run(module, builder)
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2))
    builder.getModulePassManager().run(module, builder)
    return module.as_bitcode()


def _optimize_module(module: llvm.ModuleRef, target: Target) -> None:
    """Runs cleanup passes only: the emitters have already done CSE, loop-invariant code motion and vectorization."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_always_inliner_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(
        module,
        llvm.create_pass_builder(_get_target_machine(target), llvm.create_pipeline_tuning_options(speed_level=2)),
    )


def compile_to_object(name: str, text: str, target: Target, opt_level: int = 2) -> KernelBinary:
    with _parse_module(text, target) as module:
        if opt_level:
            _optimize_module(module, target)
        return KernelBinary(name, _get_target_machine(target, opt_level).emit_object(module))


def compile_to_ptx(text: str, target: Target) -> str:
    # Left to the cycle collector after an exception, the module could be freed after its context, which crashes.
    with _parse_module(text, target) as module:
        for name in re.findall(r"^declare \w+ @(__nv_\w+)", text, re.MULTILINE):
            module.link_in(llvm.parse_bitcode(_extract_libdevice_function(name, target), module._context))
            module.get_function(name).linkage = "internal"
        _optimize_module(module, target)
        return _get_target_machine(target).emit_assembly(module)


def compile_to_cubin(name: str, assembly: str, target: Target) -> KernelBinary:
    options, source = [f"-arch={target.name}", "-verbose", "-no-cache"], assembly.encode()
    linker = nvjitlink.create(len(options), options)
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, source, len(source), name)
        nvjitlink.complete(linker)
        binary, log = bytearray(nvjitlink.get_linked_cubin_size(linker)), bytearray(nvjitlink.get_info_log_size(linker))
        nvjitlink.get_linked_cubin(linker, binary)
        nvjitlink.get_info_log(linker, log)
    except nvjitlink.nvJitLinkError as error:
        log = bytearray(nvjitlink.get_error_log_size(linker))
        nvjitlink.get_error_log(linker, log)
        raise InternalError(f"nvJitLink rejected the generated PTX: {log.decode()}") from error
    finally:
        nvjitlink.destroy(linker)
    register_count = max(map(int, re.findall(rb"[Uu]sed (\d+) registers", log)), default=0)
    spill_bytes = sum(map(int, re.findall(rb"(\d+) bytes spill stores", log)))
    return KernelBinary(name, bytes(binary), assembly, register_count, spill_bytes)


def compile_kernel(name: str, text: str, target: Target) -> KernelBinary:
    return (
        compile_to_cubin(name, compile_to_ptx(text, target), target)
        if target.is_gpu
        else compile_to_object(name, text, target)
    )
