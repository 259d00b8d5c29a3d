def make_two_stages(function="tanh", op_name="jit(f)/centre", source_file="model.py"):
    """A column reduction, then a kernel that needs all of it. Only the second depends on `function`."""
    return f"""HloModule two_stages
add {{
  a = f32[] parameter(0)
  b = f32[] parameter(1)
  ROOT sum = f32[] add(a, b)
}}
ENTRY main {{
  x = f32[600,600] parameter(0)
  zero = f32[] constant(0)
  sums = f32[600] reduce(x, zero), dimensions={{0}}, to_apply=add
  wide = f32[600,600] broadcast(sums), dimensions={{0}}
  centred = f32[600,600] subtract(x, wide), metadata={{op_name="{op_name}" source_file="{source_file}" source_line=2}}
  ROOT result = f32[600,600] {function}(centred)
}}"""


def make_difference(dtype="f32"):
    return f"""HloModule difference
ENTRY main {{
  x.1 = {dtype}[2] parameter(0)
  y.1 = {dtype}[2] parameter(1), metadata={{op_name="params['y']"}}
  ROOT result = {dtype}[2] subtract(x.1, y.1)
}}"""
