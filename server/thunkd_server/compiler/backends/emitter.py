"""thunkd's emitters as a backend for dots and convolutions."""

import dataclasses
from collections.abc import Sequence

from thunkd_server.compiler.backends.gemm_sites import GemmSite, estimate_copy
from thunkd_server.compiler.backends.interface import Backend
from thunkd_server.compiler.codegen.emitters.gemm.dispatch import has_direct_kernel
from thunkd_server.compiler.codegen.emitters.gemm.gpu import drop_disabled_tensor_cores, get_matrix_family
from thunkd_server.compiler.codegen.emitters.gemm.problem import make_gemm_problem
from thunkd_server.compiler.fusion.configs import Config, DefaultConfig, GemmTilingConfig, GemvConfig
from thunkd_server.compiler.fusion.gemm.conv_canonicalizer import canonicalize_convolution
from thunkd_server.compiler.fusion.gemm.dot_strength_reduction import expand_gemv, is_gemv
from thunkd_server.compiler.fusion.gemm.gemm_shape import get_gemm_shape
from thunkd_server.compiler.performance.gemm import GemmDescription, estimate_tiling, rank_tilings
from thunkd_server.compiler.performance.hlo_costs import count_gemm_operations
from thunkd_server.compiler.performance.model import Estimate, Workload, add_estimates, estimate_time
from thunkd_server.executable.families import KernelFamily
from thunkd_server.hlo.ir import Instruction

_MAX_TILINGS = 4
_DIRECT_EFFICIENCY = 0.15  # each multiply-add loads both of its operands


class EmitterBackend(Backend[GemmSite]):
    def list_configs(self, site: GemmSite) -> Sequence[Config]:
        if is_gemv(site.hero):
            return [GemvConfig()]
        if has_direct_kernel(site.hero):
            return [DefaultConfig()]
        tilings = rank_tilings(self._describe_gemm(site, True), self.target.gpu)[:_MAX_TILINGS]
        has_epilogue = bool(site.estimate_epilogue_kernel(self.target.gpu))
        return [*tilings, *[dataclasses.replace(tilings[0], fuses_epilogue=False)] * has_epilogue]

    def get_family(self, site: GemmSite, config: Config) -> KernelFamily:
        if isinstance(config, GemmTilingConfig):
            return get_matrix_family(self._describe_gemm(site, True).core_type if config.uses_tensor_cores else None)
        return KernelFamily.ROW if isinstance(config, GemvConfig) else KernelFamily.MATRIX_FMA

    def estimate_time(self, site: GemmSite, config: Config) -> Estimate:
        gpu = self.target.gpu
        if isinstance(config, GemmTilingConfig):
            steps = [estimate_tiling(self._describe_gemm(site, config.fuses_epilogue), config, gpu)]
            steps += [] if config.fuses_epilogue else site.estimate_epilogue_kernel(gpu)
        else:
            gemm = self._describe_gemm(site, True)
            operations = count_gemm_operations(gemm.extents.multiply_adds, gemm.accumulator_type, None)
            steps = [estimate_time(Workload(gemm.memory_bytes, operations, _DIRECT_EFFICIENCY), gpu)]
        return add_estimates(steps + [estimate_copy(site.hero, gpu)] * site.updates_in_place)

    def get_workspace_bytes(self, site: GemmSite, config: Config) -> int:
        if not isinstance(config, GemmTilingConfig) or config.split_k == 1:
            return 0
        return config.split_k * site.hero.shape.size * self._describe_gemm(site, True).accumulator_type.itemsize

    def lower(self, site: GemmSite, config: Config) -> Instruction | None:
        if isinstance(config, GemvConfig):
            return expand_gemv(site.hero)
        return canonicalize_convolution(site.hero, self.target) if site.hero.opcode == "convolution" else None

    def _describe_gemm(self, site: GemmSite, fuses_epilogue: bool) -> GemmDescription:
        gemm = site.describe_gemm(True, fuses_epilogue)
        if site.hero.opcode == "convolution" and make_gemm_problem(site.hero).shape.m != get_gemm_shape(site.hero).m:
            gemm = dataclasses.replace(
                gemm, extents=dataclasses.replace(gemm.extents, m=gemm.extents.n, n=gemm.extents.m)
            )
        return drop_disabled_tensor_cores(gemm, self.options)
