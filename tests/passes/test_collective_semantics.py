"""The values of collectives whose lowering is more than one library call."""

import ml_dtypes
import numpy as np
import pytest

from tests.collectives.modules import make_replicated
from tests.service.servers import Server

DEVICES = "host:0,host:1,host:2,host:3"
ADD_BF16 = "add_bf16 { a = bf16[] parameter(0) b = bf16[] parameter(1) ROOT c = bf16[] add(a, b) }"


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server"), "--host-devices", "4", gpus=0) as server, server.connect() as client:
        yield client


@pytest.mark.parametrize(
    "collective", ["bf16[4] all-reduce(x)", "bf16[1] reduce-scatter(x), dimensions={0}"], ids=["all-reduce", "scatter"]
)
def test_narrow_sums_across_devices_round_once(client, collective):
    hlo = make_replicated(
        f"x = bf16[4] parameter(0) ROOT y = {collective}, to_apply=add_bf16", 4, computations=ADD_BF16
    )
    x = np.repeat([[256], [1], [1], [0]], 4, axis=1).astype(ml_dtypes.bfloat16)
    assert set(client.compile(hlo, device=DEVICES)(x)[0].astype(np.float64).flat) == {258}


def test_broadcast_gives_zeros_to_replicas_outside_its_groups(client):
    hlo = make_replicated("x = f32[1] parameter(0) ROOT y = f32[1] collective-broadcast(x), replica_groups={{3,1}}", 4)
    assert client.compile(hlo, device=DEVICES)(np.float32([[1], [2], [3], [4]]))[0].tolist() == [[0], [4], [0], [4]]
