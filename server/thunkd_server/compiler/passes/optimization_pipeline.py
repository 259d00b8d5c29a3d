"""The passes that lower any verified module to core HLO."""

from functools import partial

from thunkd_server.compiler.passes.algebraic_simplifier import remove_barriers, simplify_module
from thunkd_server.compiler.passes.bitcast_decomposer import expand_bitcasts
from thunkd_server.compiler.passes.call_graph import flatten_call_graph, inline_calls
from thunkd_server.compiler.passes.custom_call_rewriter.rewrite_pass import rewrite_library_calls
from thunkd_server.compiler.passes.expanders.rng_expander import expand_rng
from thunkd_server.compiler.passes.legality_check import check_legality, reject_side_effects
from thunkd_server.compiler.passes.loops.while_loop_simplifier import optimize_control_flow
from thunkd_server.compiler.passes.pass_pipeline import Pass
from thunkd_server.compiler.passes.spmd.all_reduce_combiner import combine_all_reduces
from thunkd_server.compiler.passes.spmd.shard_map_lowering import lower_manual_sharding
from thunkd_server.compiler.passes.tuple_flattener import flatten_tuples
from thunkd_server.executable.target import CompileOptions, Target


def build_optimization_pipeline(target: Target, options: CompileOptions) -> list[Pass]:
    return [
        Pass("refuse-outside-effects", reject_side_effects),
        Pass("expand-bitcasts", expand_bitcasts),
        Pass("flatten-call-graph", flatten_call_graph),
        Pass("inline-calls", inline_calls),
        Pass("make-library-calls", partial(rewrite_library_calls, target=target, options=options)),
        Pass("flatten-tuples", flatten_tuples),
        Pass("spread-over-devices", lower_manual_sharding),
        Pass("expand-rng", expand_rng),
        Pass("expand-and-simplify", partial(simplify_module, max_folded_bytes=options.max_folded_bytes)),
        Pass("optimize-control-flow", partial(optimize_control_flow, max_folded_bytes=options.max_folded_bytes)),
        Pass("remove-barriers", remove_barriers),
        Pass("combine-all-reduces", combine_all_reduces),
        Pass("check-core", check_legality),
    ]
