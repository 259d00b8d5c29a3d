"""RPC overhead compared with plain grpcio on the same machine, and a disk-cache hit compared with a cold compile.

    python benchmarks/rpc.py [small] [pipelined] [transfer] [cache] [--mebibytes 1024]

Each ratio is the baseline's time divided by thunkd's, so above 1 means that thunkd is faster. Measurements are
interleaved, over loopback TCP, with each server in its own process.
"""

import argparse
import itertools
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc
import numpy as np

import thunkd

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.service import modules
from tests.service.servers import Server

CHUNK_BYTES = 1 << 20


def serve_baseline(ports: Any) -> None:
    """Runs a minimal grpcio server and puts its port in `ports`. Like thunkd, it stores the array that it receives."""
    stored = [np.empty(0, np.uint8)]

    def put(chunks: Iterator[bytes], _: Any) -> bytes:
        size = int(next(chunks))
        if stored[0].size != size:  # otherwise reuse the mapped pages, as a device's memory pool does
            stored[0] = np.empty(size, np.uint8)
        receive_chunks(chunks, stored[0])
        return b""

    handlers = {
        "Echo": grpc.unary_unary_rpc_method_handler(lambda message, _: message),
        "EchoStream": grpc.stream_stream_rpc_method_handler(lambda messages, _: messages),
        "Put": grpc.stream_unary_rpc_method_handler(put),
        "Fetch": grpc.unary_stream_rpc_method_handler(lambda _, __: iterate_chunks(stored[0])),
    }
    server = grpc.server(ThreadPoolExecutor(4), [grpc.method_handlers_generic_handler("Bare", handlers)])
    ports.put(server.add_insecure_port("127.0.0.1:0"))
    server.start()
    server.wait_for_termination()


def iterate_chunks(array: np.ndarray) -> Iterator[bytes]:
    for start in range(0, array.size, CHUNK_BYTES):
        yield array[start : start + CHUNK_BYTES].tobytes()


def receive_chunks(chunks: Iterator[bytes], array: np.ndarray) -> None:
    for start, chunk in zip(range(0, array.size, CHUNK_BYTES), chunks, strict=True):
        array.data[start : start + len(chunk)] = chunk


def time_call(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def time_interleaved(
    baseline_action: Callable[[], object], thunkd_action: Callable[[], object], sample_count: int
) -> tuple[float, float]:
    times = [(time_call(baseline_action), time_call(thunkd_action)) for _ in range(sample_count + 1)][1:]
    return statistics.median(pair[0] for pair in times), statistics.median(pair[1] for pair in times)


def report_ratio(label: str, goal: float, times: tuple[float, float], format_time: Callable[[float], str]) -> bool:
    ratio = times[0] / times[1]
    suffix = "" if ratio >= goal else "  SHORT"
    print(
        f"{label:28} peer {format_time(times[0]):>12}  thunkd {format_time(times[1]):>12}"
        f"  ratio {ratio:6.2f}  goal {goal}{suffix}"
    )
    return ratio >= goal


def benchmark_small_call(baseline_channel: grpc.Channel, client: thunkd.Client, _: argparse.Namespace) -> bool:
    call_count, echo = 200, baseline_channel.unary_unary("/Bare/Echo")
    executable, x = client.compile(modules.make_affine()), np.ones(4, np.float32)
    message = x.tobytes() * 2
    times = time_interleaved(
        lambda: [echo(message) for _ in range(call_count)], lambda: [executable(x, x) for _ in range(call_count)], 15
    )
    return report_ratio("one small execute", 0.8, times, lambda total: f"{total / call_count * 1e6:.0f} us")


def benchmark_pipelining(baseline_channel: grpc.Channel, client: thunkd.Client, _: argparse.Namespace) -> bool:
    count, stream = 5000, baseline_channel.stream_stream("/Bare/EchoStream")
    executable, step = client.compile(modules.make_affine(1)), client.put(np.ones(4, np.float32))

    def launch_all() -> None:
        total = step
        for _ in range(count):
            (total,) = executable.launch(total, step)
        assert total.numpy()[0] == count + 1

    times = time_interleaved(lambda: list(stream(iter([bytes(32)] * count))), launch_all, 5)
    return report_ratio("small launches, pipelined", 2, times, lambda total: f"{count / total:.0f} /s")


def benchmark_transfer(baseline_channel: grpc.Channel, client: thunkd.Client, options: argparse.Namespace) -> bool:
    array = np.full(options.mebibytes << 20, 7, np.uint8)
    buffers: list[thunkd.Buffer] = []

    def put_baseline() -> None:
        baseline_channel.stream_unary("/Bare/Put")(itertools.chain([str(array.size).encode()], iterate_chunks(array)))

    def put() -> None:
        buffers.clear()
        buffers.append(client.put(array))

    def fetch_baseline() -> None:
        receive_chunks(baseline_channel.unary_stream("/Bare/Fetch")(b""), np.empty_like(array))

    def format_bandwidth(total: float) -> str:
        return f"{array.size / total / 1e9:.2f} GB/s"

    put_goal_met = report_ratio(
        f"put of {options.mebibytes} MiB", 0.8, time_interleaved(put_baseline, put, 9), format_bandwidth
    )
    return (
        report_ratio(
            f"fetch of {options.mebibytes} MiB",
            0.8,
            time_interleaved(fetch_baseline, lambda: buffers[0].numpy(), 9),
            format_bandwidth,
        )
        and put_goal_met
    )


def benchmark_disk_cache(_: grpc.Channel, __: thunkd.Client, ___: argparse.Namespace) -> bool:
    """Times each compile until the device has loaded the executable: a put completes only after the preceding load."""
    import compare
    import programs

    hlos = {name: compare.to_hlo(*programs.build(name, "cpu")) for name in programs.PROGRAMS}
    times: dict[str, list[float]] = {name: [] for name in hlos}
    with tempfile.TemporaryDirectory() as directory:
        for tier in ("miss", "disk"):
            with thunkd.embedded(cache_dir=directory) as client:
                client.compile(modules.make_affine(modules.get_unique_scale()))(*np.ones((2, 4), np.float32))
                for name, hlo in hlos.items():
                    start = time.perf_counter()
                    executable = client.compile(hlo)
                    client.put(0)
                    times[name].append(time.perf_counter() - start)
                    assert executable.stats.cache == tier
    for name, (cold, hit) in times.items():
        report_ratio(f"disk cache, {name}", 20, (cold, hit), format_milliseconds)
    ratios = [cold / hit for cold, hit in times.values()]
    print(f"disk cache: {statistics.geometric_mean(ratios):.1f} (worst {min(ratios):.1f}; goal 20)")
    return statistics.geometric_mean(ratios) >= 20


def format_milliseconds(total: float) -> str:
    return f"{total * 1e3:.1f} ms"


BENCHMARKS = {
    "small": benchmark_small_call,
    "pipelined": benchmark_pipelining,
    "transfer": benchmark_transfer,
    "cache": benchmark_disk_cache,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", help=", ".join(BENCHMARKS))
    parser.add_argument("--mebibytes", type=int, default=1024)
    options = parser.parse_args()
    if unknown := set(options.rows) - BENCHMARKS.keys():
        parser.error(f"no such row: {', '.join(unknown)}")
    context = multiprocessing.get_context("spawn")
    ports = context.Queue()
    context.Process(target=serve_baseline, args=(ports,), daemon=True).start()
    with (
        grpc.insecure_channel(f"127.0.0.1:{ports.get()}", [("grpc.enable_http_proxy", 0)]) as baseline_channel,
        tempfile.TemporaryDirectory() as directory,
        Server(directory) as server,
        server.connect() as client,
    ):
        goals_met = [BENCHMARKS[row](baseline_channel, client, options) for row in options.rows or BENCHMARKS]
    sys.exit(not all(goals_met))


if __name__ == "__main__":
    main()
