"""Picks the algorithm for a sort or top-k."""

from thunkd_server.compiler.codegen.emitters.sorting.bitonic import (
    MAX_SELECTION_K,
    SORT_TILE_SIZE,
    plan_bitonic_sort,
    plan_top_k_selection,
)
from thunkd_server.compiler.codegen.emitters.sorting.host import plan_host_sort
from thunkd_server.compiler.codegen.emitters.sorting.radix import plan_radix_sort
from thunkd_server.compiler.codegen.emitters.sorting.sort_keys import SortDescription
from thunkd_server.compiler.codegen.kernel import FusionEmissionPlan, FusionEmitterContext


def plan_sort(context: FusionEmitterContext) -> FusionEmissionPlan:
    sort = SortDescription(context)
    if not context.on_gpu:
        return plan_host_sort(context, sort)
    if sort.length <= SORT_TILE_SIZE or not sort.key:
        return plan_bitonic_sort(context, sort)
    # One block reading a very long row would be slower than many blocks sorting it.
    if sort.output_length <= MAX_SELECTION_K and sort.length <= 2**18 * sort.row_count:
        return plan_top_k_selection(context, sort)
    return plan_radix_sort(context, sort)
