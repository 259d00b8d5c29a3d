"""Links object files into this process with LLVM's ORC JIT."""

import functools
import itertools
import sys
from collections.abc import Iterable, Mapping

import llvmlite.binding as llvm

from thunkd.errors import CorruptExecutableError
from thunkd_server.runtime.host.object_files import merge_objects

_LINKS_PER_SESSION = 32
_library_ids = itertools.count()


@functools.cache
def _get_target_machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(opt=1, reloc="pic", codemodel="small")


def compile_llvm_ir(llvm_ir: str) -> bytes:
    """An object file of the runtime's own code, for any CPU of this architecture."""
    module = llvm.parse_assembly(llvm_ir)
    builder = llvm.create_pass_builder(_get_target_machine(), llvm.create_pipeline_tuning_options())
    passes = llvm.create_new_module_pass_manager()
    passes.add_always_inliner_pass()
    passes.run(module, builder)
    return _get_target_machine().emit_object(module)


class _Session:
    """LLVM frees a library's bookkeeping only with its session, so a session links a bounded number of libraries."""

    def __init__(self) -> None:
        self.jit = llvm.create_lljit_compiler(_get_target_machine(), use_jit_link=True, suppress_errors=True)
        self.link_count = 0


class LinkedCode:
    """Maps each export to its address. The code stays loaded until `close`."""

    def __init__(self, session: _Session, tracker: llvm.ResourceTracker) -> None:
        self._session: _Session | None = session  # freed with its last reference
        self._tracker = tracker

    def __getitem__(self, name: str) -> int:
        return self._tracker[name]

    def close(self) -> None:
        self._tracker.close()
        self._session = None

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self.close()  # the tracker must be disposed of before its session


@functools.cache
def _get_session() -> _Session:
    return _Session()


def link_objects(objects: Iterable[bytes], imports: Mapping[str, int], exports: Iterable[str]) -> LinkedCode:
    """The result takes a few memory mappings, however many objects there are."""
    builder = llvm.JITLibraryBuilder().add_current_process()
    for name, address in imports.items():
        builder.import_symbol(name, address)
    for name in exports:
        builder.export_symbol(name)
    session = _get_session()
    session.link_count += 1
    if session.link_count >= _LINKS_PER_SESSION:
        _get_session.cache_clear()
    try:
        builder.add_object_img(merge_objects(objects))
        return LinkedCode(session, builder.link(session.jit, f"library{next(_library_ids)}"))
    except (RuntimeError, ValueError) as error:
        raise CorruptExecutableError(f"the executable's code cannot be linked: {error}") from error
