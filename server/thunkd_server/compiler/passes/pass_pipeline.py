"""Named passes, and the driver that runs them over a group of modules."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from thunkd.errors import InternalError, InvalidModuleError
from thunkd_server.hlo.ir import Module
from thunkd_server.hlo.verifier import verify_module

PassObserver = Callable[[str, Module, bool], None]
"""Called after each pass with the pass name, the module and whether the module changed."""


@dataclass(frozen=True)
class Pass:
    name: str
    run: Callable[[Module], bool]  # edits the module in place and returns whether it changed


def run_pipeline(
    passes: Iterable[Pass],
    modules: Sequence[Module],
    *,
    verify_each: bool = False,
    observer: PassObserver | None = None,
) -> bool:
    """Runs each pass over all `modules` before the next pass starts. Returns whether any module changed."""
    any_changed = False
    for hlo_pass in passes:
        for module in modules:
            changed = hlo_pass.run(module)
            any_changed |= changed
            if changed and verify_each:
                _verify_after_pass(hlo_pass, module)
            if observer:
                observer(hlo_pass.name, module, changed)
    return any_changed


def _verify_after_pass(hlo_pass: Pass, module: Module) -> None:
    try:
        verify_module(module)
    except InvalidModuleError as error:
        raise InternalError(f"the pass {hlo_pass.name} left an invalid module: {error}") from error
