"""The fake NCCL rejects the usage that NCCL's documentation forbids."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from cuda.bindings import driver
from nccl.bindings import nccl

from thunkd.errors import DeviceLostError
from thunkd_server.runtime.cuda.api import call_driver
from thunkd_server.runtime.cuda.context import CudaContext

F32, S32, SUM, MAX = nccl.DataType.Float32, nccl.DataType.Int32, nccl.RedOp.Sum, nccl.RedOp.Max


class Rank:
    def __init__(self, unique_id, rank_index, ordinal):
        self.index, self.gpu = rank_index, CudaContext(ordinal)
        self.stream = int(self.gpu.stream)
        self.memory = int(call_driver(driver.cuMemAlloc, 512))
        self.gpu.cleanup.callback(driver.cuMemFree, self.memory)
        call_driver(driver.cuMemsetD8Async, self.memory, 0, 512, self.stream)
        self.unique_id = unique_id

    def connect(self):
        self.communicator = nccl.comm_init_rank_config(2, self.unique_id, self.index, nccl.Config())
        self.gpu.cleanup.callback(nccl.comm_abort, self.communicator)

    def all_reduce(self, count=4, dtype=F32, reduction=SUM, offset=256):
        nccl.all_reduce(self.memory, self.memory + offset, count, dtype, reduction, self.communicator, self.stream)

    def all_gather(self):
        nccl.all_gather(self.memory, self.memory + 256, 4, F32, self.communicator, self.stream)

    def capture(self):
        call_driver(
            driver.cuStreamBeginCapture, self.stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        )
        self.all_reduce()
        graph = call_driver(driver.cuStreamEndCapture, self.stream)
        graph_exec = call_driver(driver.cuGraphInstantiate, graph, 0)
        self.gpu.cleanup.callback(driver.cuGraphDestroy, graph)
        self.gpu.cleanup.callback(driver.cuGraphExecDestroy, graph_exec)
        return lambda: call_driver(driver.cuGraphLaunch, graph_exec, self.stream)


@pytest.fixture
def outcomes(simulator):
    """Runs one function on each of two ranks, and returns each rank's error message, or "" on success."""

    def run(*functions, ordinals=(2, 3)):
        call_driver(driver.cuInit, 0)
        unique_id = nccl.get_unique_id()

        def run_rank(rank_index):
            rank = Rank(unique_id, rank_index, ordinals[rank_index])
            try:
                rank.connect()
                functions[rank_index](rank)
                rank.gpu.synchronize_stream()
            except nccl.NCCLError as error:
                return str(error)
            except DeviceLostError:
                return str(simulator.device(ordinals[rank_index]).fault)
            finally:
                rank.gpu.cleanup.close()
            return ""

        with simulator.configured(devices=4), ThreadPoolExecutor(2) as pool:
            return list(pool.map(run_rank, range(2)))

    return run


def test_matching_collectives_succeed(outcomes):
    assert outcomes(Rank.all_reduce, lambda rank: rank.all_reduce(offset=0)) == ["", ""]


@pytest.mark.parametrize(
    "second",
    [
        pytest.param(lambda rank: rank.all_reduce(count=5), id="count"),
        pytest.param(lambda rank: rank.all_reduce(dtype=S32), id="type"),
        pytest.param(lambda rank: rank.all_reduce(reduction=MAX), id="reduction"),
        pytest.param(lambda rank: (rank.all_gather(), rank.all_reduce()), id="order"),
        pytest.param(lambda rank: rank.capture()(), id="captured on one"),
    ],
)
def test_mismatched_collectives_fail(outcomes, second):
    assert all("ranks disagree" in outcome for outcome in outcomes(Rank.all_reduce, second))


def test_graphs_from_different_captures(outcomes):
    def launch_different_graph(rank):
        [rank.capture(), rank.capture()][rank.index]()

    assert all("ranks disagree" in outcome for outcome in outcomes(launch_different_graph, launch_different_graph))


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda rank: rank.all_reduce(offset=4), "overlap"),
        (lambda rank: rank.all_reduce(count=200), "out of bounds"),
        (lambda rank: rank.all_reduce(dtype=99), "unknown data type"),
        (lambda rank: nccl.send(rank.memory, 1, F32, 2, rank.communicator, rank.stream), "no such peer"),
        (lambda rank: nccl.send(rank.memory, 1, F32, rank.index, rank.communicator, rank.stream), "both its halves"),
        (lambda rank: nccl.group_end(), "no group"),
    ],
)
def test_misuse(outcomes, misuse, message):
    assert all(message in outcome for outcome in outcomes(misuse, misuse))


def test_two_ranks_on_one_gpu(outcomes):
    assert all("one GPU" in outcome for outcome in outcomes(Rank.all_reduce, Rank.all_reduce, ordinals=(2, 2)))
