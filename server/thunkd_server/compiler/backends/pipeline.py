"""The passes from core HLO to fused HLO in which every instruction has its config."""

from collections.abc import Callable, Iterator, Sequence

from thunkd_server.compiler.backends.cublaslt import CublasLtBackend
from thunkd_server.compiler.backends.cublaslt_epilogues import fold_epilogues
from thunkd_server.compiler.backends.cudnn import CudnnBackend
from thunkd_server.compiler.backends.emitter import EmitterBackend
from thunkd_server.compiler.backends.gemm_sites import GemmSite, find_gemm_sites
from thunkd_server.compiler.backends.interface import Backend, BackendCandidate, add_candidates, set_config
from thunkd_server.compiler.backends.kernels import KernelBackend, create_kernel_site
from thunkd_server.compiler.backends.selector import ConfigSelector
from thunkd_server.compiler.backends.while_loops import WhileBackend, find_while_sites
from thunkd_server.compiler.fusion.attention.attention_fusion import fuse_attention
from thunkd_server.compiler.fusion.configs import DefaultConfig, WhileConfig, WhileForm
from thunkd_server.compiler.fusion.dynamic_slice_fusion import fuse_dynamic_slices
from thunkd_server.compiler.fusion.fusion_pipeline import FUSION_PASS_NAME, create_computation_pass, fuse_computation
from thunkd_server.compiler.fusion.gemm.conv_canonicalizer import canonicalize_convolution
from thunkd_server.compiler.fusion.gemm.dot_strength_reduction import expand_small_dots
from thunkd_server.compiler.fusion.pre_fusion_rewrites import run_pre_fusion_rewrites
from thunkd_server.compiler.fusion.reduction_splitter import canonicalize_reductions
from thunkd_server.compiler.fusion.while_loop_fusion import fuse_independent_loops
from thunkd_server.compiler.passes.pass_pipeline import Pass
from thunkd_server.compiler.passes.rewriter import RuleSet, apply_rules
from thunkd_server.compiler.performance.calls import estimate_call
from thunkd_server.compiler.performance.hlo_costs import get_trip_count
from thunkd_server.executable.families import LIBRARY_FAMILIES, KernelFamily
from thunkd_server.executable.target import CompileOptions, Target
from thunkd_server.hlo.ir import Computation, Instruction, Module

CHOOSE_KERNEL_CONFIGS = "choose-kernel-configs"


def build_fusion_pipeline(
    target: Target, options: CompileOptions, selector: ConfigSelector | None = None
) -> list[Pass]:
    passes = _BackendSelectionPasses(target, options, selector or ConfigSelector())
    fuses_attention = KernelFamily.ATTENTION not in options.disabled_families
    return [
        create_computation_pass("fuse-attention", lambda body: fuses_attention and fuse_attention(body, target)),
        create_computation_pass("expand-small-dots", lambda body: expand_small_dots(body, target)),
        Pass("choose-loop-forms", passes.choose_loop_forms),
        Pass("choose-products", passes.choose_gemm_backends),
        Pass("use-windows", lambda module: fuse_dynamic_slices(module, target)),
        create_computation_pass("fold-additions", fold_epilogues),
        Pass("fuse-independent-loops", lambda module: fuse_independent_loops(module.entry, options)),
        create_computation_pass("prepare-fusion", lambda body: run_pre_fusion_rewrites(body, target)),
        create_computation_pass("shape-reductions", lambda body: canonicalize_reductions(body, target)),
        create_computation_pass(FUSION_PASS_NAME, lambda body: fuse_computation(body, target, options)),
        Pass(CHOOSE_KERNEL_CONFIGS, passes.choose_kernel_configs),
    ]


def _walk_computations(
    computation: Computation, execution_count: float = 1, is_in_graph: bool = True
) -> Iterator[tuple[Computation, float, bool]]:
    """Callers first, each with its execution count, and whether its steps are separate launches.

    A loop's form is read only after its computation has been yielded.
    """
    yield computation, execution_count, is_in_graph
    for caller in computation.get_instructions():
        if caller.opcode == "while":
            config = caller.attrs["config"]
            stays_in_graph = is_in_graph and (config is None or config.form is WhileForm.GRAPH)
            for callee in caller.called:
                yield from _walk_computations(callee, execution_count * get_trip_count(caller), stays_in_graph)
        elif caller.opcode == "conditional":
            for callee in caller.called:
                yield from _walk_computations(callee, execution_count, is_in_graph)


class _BackendSelectionPasses:
    def __init__(self, target: Target, options: CompileOptions, selector: ConfigSelector) -> None:
        self._target, self._options, self._selector = target, options, selector
        self._gemm_backends: list[Backend[GemmSite]] = [
            backend(target, options) for backend in (CublasLtBackend, CudnnBackend, EmitterBackend)
        ]

    def choose_loop_forms(self, module: Module) -> bool:
        """Outer loops first: inside a kernel, a loop has no choice."""
        if not self._target.is_gpu:
            return False
        changed, backend = False, WhileBackend(self._target, self._options, self._list_gemm_sites)
        for computation, execution_count, is_in_graph in _walk_computations(module.entry):
            if is_in_graph:
                sites = [add_candidates(site, [backend]) for site in find_while_sites(computation, execution_count)]
                for site, candidate in zip(sites, self._selector.select_candidates(sites), strict=True):
                    assert isinstance(candidate.config, WhileConfig)
                    set_config(site.hero, candidate.config)
                    changed = True
        return changed

    def choose_gemm_backends(self, module: Module) -> bool:
        computations, sites = list(_walk_computations(module.entry)), list[GemmSite]()
        for computation, execution_count, is_in_graph in computations if self._target.is_gpu else ():
            for site in self._list_gemm_sites(computation, execution_count):
                if not is_in_graph:  # a kernel cannot call a library, and its steps are not timed apart
                    site.candidates = [
                        candidate for candidate in site.candidates if candidate.family not in LIBRARY_FAMILIES
                    ]
                    site.is_measurable = False
                sites += [site] if site.candidates else []
        choices = dict(
            zip(
                (site.hero for site in sites),
                zip(sites, self._selector.select_candidates(sites), strict=True),
                strict=True,
            )
        )
        rules = RuleSet({opcode: [self._create_lowering_rule(choices)] for opcode in ("dot", "convolution")})
        return sum(apply_rules(computation, rules) for computation, _, _ in computations) > 0 or bool(sites)

    def choose_kernel_configs(self, module: Module) -> bool:
        if self._selector.follows_model_only:
            return False
        backend, sites, other_seconds = KernelBackend(self._target, self._options), [], 0.0
        for computation, execution_count, is_in_graph in _walk_computations(module.entry):
            for instruction in computation.get_instructions() if is_in_graph else ():
                if instruction.opcode == "kernel":
                    sites.append(add_candidates(create_kernel_site(instruction, execution_count), [backend]))
                elif instruction.opcode in ("product", "library-call") and self._target.is_gpu:
                    other_seconds += execution_count * estimate_call(instruction, self._target.gpu).seconds
        sites = [site for site in sites if site.candidates]
        for site, candidate in zip(sites, self._selector.select_candidates(sites, other_seconds), strict=True):
            if candidate.config != DefaultConfig() or candidate.config.measured_seconds:
                set_config(site.hero, candidate.config)
        return any(site.hero.attrs["config"] for site in sites)

    def _list_gemm_sites(self, computation: Computation, execution_count: float = 1) -> Sequence[GemmSite]:
        sites = (add_candidates(site, self._gemm_backends) for site in find_gemm_sites(computation, execution_count))
        return [site for site in sites if site.candidates]

    def _create_lowering_rule(
        self, choices: dict[Instruction, tuple[GemmSite, BackendCandidate]]
    ) -> Callable[[Instruction], Instruction | None]:
        def lower_gemm(hero: Instruction) -> Instruction | None:
            if hero not in choices:  # on the host, or made by the rewrite of a convolution
                return canonicalize_convolution(hero, self._target) if hero.opcode == "convolution" else None
            site, candidate = choices[hero]
            set_config(hero, candidate.config)
            return candidate.backend.lower(site, candidate.config)

        return lower_gemm
