import numpy as np
import pytest

from tests.support.run import compile_hlo, run_executable
from thunkd_server.executable.serialization import deserialize_executable, serialize_executable

RNG_INSTRUCTIONS = "a = f64[] constant(0) b = f64[] constant(1) drawn = f64[8] rng(a, b), distribution=rng_uniform"
STRAIGHT_LINE_HLO = f"HloModule m ENTRY main {{ {RNG_INSTRUCTIONS} ROOT r = f64[1,8] reshape(drawn) }}"
STATE = "s = (s32[], f64[3,8]) parameter(0) i = s32[] get-tuple-element(s), index=0"
LOOP_HLO = f"""HloModule m
    test {{ {STATE} n = s32[] constant(3) ROOT c = pred[] compare(i, n), direction=LT }}
    body {{ {STATE} {RNG_INSTRUCTIONS}
      rows = f64[3,8] get-tuple-element(s), index=1
      row = f64[1,8] reshape(drawn) zero = s32[] constant(0) one = s32[] constant(1) j = s32[] add(i, one)
      more = f64[3,8] dynamic-update-slice(rows, row, i, zero)
      ROOT r = (s32[], f64[3,8]) tuple(j, more) }}
    ENTRY main {{
      i = s32[] constant(0) z = f64[] constant(0) rows = f64[3,8] broadcast(z), dimensions={{}}
      s = (s32[], f64[3,8]) tuple(i, rows)
      w = (s32[], f64[3,8]) while(s), condition=test, body=body
      ROOT r = f64[3,8] get-tuple-element(w), index=1 }}"""


@pytest.mark.parametrize("hlo", [STRAIGHT_LINE_HLO, LOOP_HLO], ids=["straight", "in_a_loop"])
def test_rng_is_reseeded_in_each_run_and_after_each_load(device, hlo):
    serialized = serialize_executable(compile_hlo(hlo, device))
    samples = np.array([run_executable(deserialize_executable(serialized), [], device, runs=4) for _ in range(2)])
    assert len(np.unique(samples)) == samples.size
    assert 0 <= samples.min() <= samples.max() < 1
