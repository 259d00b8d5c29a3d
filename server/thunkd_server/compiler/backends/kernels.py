"""The emitters as a backend for fused kernels: the configs are each emitter's launch parameters."""

import functools
from collections.abc import Sequence

from thunkd_server.compiler.backends.interface import Backend, Site
from thunkd_server.compiler.codegen.emitters.registry import get_kernel_family, plan_kernel
from thunkd_server.compiler.codegen.kernel import FusionEmissionPlan, FusionEmitterContext, KernelSpec
from thunkd_server.compiler.fusion.configs import Config, DefaultConfig
from thunkd_server.compiler.fusion.outlining import get_fusion_results
from thunkd_server.compiler.performance.hlo_costs import count_kernel_bytes, count_operations
from thunkd_server.compiler.performance.model import Estimate, Workload, estimate_time
from thunkd_server.executable.families import KernelFamily
from thunkd_server.executable.target import CompileOptions, Target
from thunkd_server.hlo.ir import Instruction


def create_kernel_site(kernel: Instruction, execution_count: float) -> Site:
    outputs = get_fusion_results(kernel)
    return Site(kernel, {kernel, *outputs}, outputs, execution_count)


class KernelBackend(Backend[Site]):
    """The model gives a kernel's configs one estimate, so only a measurement displaces the emitter's default."""

    def __init__(self, target: Target, options: CompileOptions) -> None:
        super().__init__(target, options)
        self._plan_kernel = functools.cache(lambda kernel: plan_kernel(FusionEmitterContext(kernel, target, options)))
        self._estimate_kernel = functools.cache(self._estimate_uncached)

    def list_configs(self, site: Site) -> Sequence[Config]:
        # Alone in a module, a kernel that updates an array in place would be timed with a copy of that array.
        return [DefaultConfig(), *(() if site.hero.attrs["in_place"] else self._plan_kernel(site.hero).configs)]

    def get_family(self, site: Site, config: Config) -> KernelFamily:
        return get_kernel_family(site.hero, self._plan_kernel(site.hero))

    def get_workspace_bytes(self, site: Site, config: Config) -> int:
        return sum(plan_kernel(FusionEmitterContext(site.hero, self.target, self.options, config)).workspace_sizes)

    def estimate_time(self, site: Site, config: Config) -> Estimate:
        return self._estimate_kernel(site.hero)

    def _estimate_uncached(self, kernel: Instruction) -> Estimate:
        if not self.target.is_gpu:  # the model is of GPUs; on the host, only `thunkd tune` asks, and it times all
            return Estimate(0, 0, "")
        plan: FusionEmissionPlan = self._plan_kernel(kernel)
        launch = next((step for step in plan.steps if isinstance(step, KernelSpec)), None)
        workload = Workload(
            count_kernel_bytes(kernel),
            count_operations([kernel]),
            blocks=launch.block_count if launch else 0,
            threads=launch.thread_count if launch else 1,
            launch_count=max(len(plan.steps), 1),
        )
        return estimate_time(workload, self.target.gpu)
