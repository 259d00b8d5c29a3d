"""Small HLO modules whose expected results are easy to compute."""

import itertools

_scale_counter = itertools.count(1000)


def make_affine(scale=2, size=4, name="affine", donate=False):
    """x * scale + y"""
    alias = ", input_output_alias={ {}: (0, {}, may-alias) }" if donate else ""
    return f"""HloModule {name}{alias}
ENTRY {name} {{
  {name}_x = f32[{size}] parameter(0)
  y = f32[{size}] parameter(1)
  c = f32[] constant({scale})
  b = f32[{size}] broadcast(c), dimensions={{}}
  m = f32[{size}] multiply({name}_x, b)
  ROOT r = f32[{size}] add(m, y)
}}"""


def get_unique_scale():
    """Returns a scale that no other test has compiled, so that its module misses the cache."""
    return next(_scale_counter)


def make_identity(*types):
    parameters = "\n".join(f"  p{i} = {array_type} parameter({i})" for i, array_type in enumerate(types))
    names = ", ".join(f"p{i}" for i in range(len(types)))
    return f"HloModule identity\nENTRY main {{\n{parameters}\n  ROOT r = ({', '.join(types)}) tuple({names})\n}}"


def make_fill(size):
    return f"""HloModule fill
ENTRY main {{
  x = f32[] parameter(0)
  ROOT r = f32[{size}] broadcast(x), dimensions={{}}
}}"""


def _make_loop(parameters, limit):
    return f"""HloModule loop
condition {{
  state = (s64[], u32[], s64[]) parameter(0)
  i = s64[] get-tuple-element(state), index=0
  n = s64[] {limit}
  ROOT more = pred[] compare(i, n), direction=NE
}}
body {{
  state = (s64[], u32[], s64[]) parameter(0)
  i = s64[] get-tuple-element(state), index=0
  x = u32[] get-tuple-element(state), index=1
  n = s64[] get-tuple-element(state), index=2
  one = s64[] constant(1)
  next = s64[] add(i, one)
  three = u32[] constant(3)
  square = u32[] multiply(x, x)
  y = u32[] add(square, three)
  ROOT r = (s64[], u32[], s64[]) tuple(next, y, n)
}}
ENTRY main {{
  x = u32[] parameter(0)
  n = s64[] {parameters}
  zero = s64[] constant(0)
  start = (s64[], u32[], s64[]) tuple(zero, x, n)
  end = (s64[], u32[], s64[]) while(start), condition=condition, body=body
  ROOT r = u32[] get-tuple-element(end), index=1
}}"""


LOOP = _make_loop("parameter(1)", "get-tuple-element(state), index=2")
"""(x, n): squares x and adds 3, n times. A negative n never ends."""

COUNTED_LOOP = _make_loop("constant(0)", f"constant({10**12})").replace("direction=NE", "direction=LT")
"""(x): the same, 10^12 times."""


def get_loop_result(x, n):
    for _ in range(n):
        x = (x * x + 3) % 2**32
    return x


def make_chain(length):
    """Returns a chain of `length` elementwise operations, which is slow to parse and to compile."""
    steps = "\n".join(f"  v{i + 1} = f32[8] {('sine', 'tanh')[i % 2]}(v{i})" for i in range(length))
    return (
        f"HloModule chain\nENTRY main {{\n  v0 = f32[8] parameter(0)\n{steps}\n  ROOT r = f32[8] negate(v{length})\n}}"
    )
