"""Replicated HLO modules as text. Their arguments and results have a leading dimension indexed by device."""

REDUCTION_COMPUTATIONS = """
add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT r = f32[] add(a, b) }
max { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT r = f32[] maximum(a, b) }
"""


def make_replicated(body, replicas, partitions=1, computations="", header=""):
    counts = f"replica_count={replicas}, num_partitions={partitions}"
    return f"HloModule m, {counts}{header}\n{REDUCTION_COMPUTATIONS}{computations}\nENTRY main {{\n{body}\n}}"


def make_all_reduce(replicas, size=4, header=""):
    body = f"x = f32[{size}] parameter(0)\nROOT y = f32[{size}] all-reduce(x), to_apply=add"
    return make_replicated(body, replicas, header=header)


def make_all_reduce_loop(replicas):
    """Returns a module in which each device runs as many all-reduces as its argument specifies."""
    loop = """
    more { s = (f32[], f32[]) parameter(0)  left = f32[] get-tuple-element(s), index=0
           ROOT c = pred[] compare(left, f32[] constant(0)), direction=GT }
    trip { s = (f32[], f32[]) parameter(0)  left = f32[] get-tuple-element(s), index=0
           total = f32[] get-tuple-element(s), index=1  all = f32[] all-reduce(left), to_apply=add
           ROOT t = (f32[], f32[]) tuple(f32[] subtract(left, f32[] constant(1)), f32[] add(total, all)) }
    """
    body = """n = f32[] parameter(0)  start = (f32[], f32[]) tuple(n, f32[] constant(0))
    end = (f32[], f32[]) while(start), condition=more, body=trip  ROOT r = f32[] get-tuple-element(end), index=1"""
    return make_replicated(body, replicas, computations=loop)
