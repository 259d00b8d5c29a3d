"""Many clients against one server on loopback, with workers killed at random and one request in ten malformed.

    python benchmarks/soak.py [--clients 32] [--minutes 10] [--gpus 1]

Four more clients stall their uploads, never read, are interrupted, and load thousands of executables. Every answer is
checked. It fails on a wrong result, an error that nothing explains, a hang, or growth of the server's memory, file
descriptors or memory mappings. The GPUs are simulated.
"""

import argparse
import contextlib
import itertools
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np

import thunkd

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.service import modules
from tests.service.raw_stream import RawStream
from tests.service.servers import Server, get_child_pids, wait_until

HANG_TIMEOUT_SECONDS = 120
SHARED_SCALE_COUNT = 24  # distinct scale constants in the modules that all clients share
SIZES = (4, 1000)
MAX_GROWTH_RATIO = 1.1
LOADS_AT_ONCE = 25
LOADED_MODULE_COUNT = 100  # above the number of unheld executables that a worker keeps, so each is loaded every time
STALL_SECONDS = 3

INTERRUPTED_PROGRAM = """
import signal, sys, numpy as np, thunkd
from tests.service import modules
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
try:
    with thunkd.connect(sys.argv[1]) as client:
        affine, array = client.compile(modules.affine(1, 1000), device="host:0"), np.ones(1000, np.float32)
        print("started", flush=True)
        for _ in range(10_000):
            affine.launch(array, array)[0].numpy()
            client.put(np.ones(1 << 20, np.float32), device="host:0")
except (KeyboardInterrupt, thunkd.DeviceLostError):
    pass
"""


class SoakError(Exception):
    pass


def assert_result_equal(actual: np.ndarray, expected: object) -> None:
    if not np.array_equal(actual, expected):
        raise SoakError(f"wrong result: {actual}, not {expected}")


class ClientThread(threading.Thread):
    """One client. Its values are small integers, so every result is exact."""

    def __init__(self, server: Server, index: int, devices: list[str], deadline: float) -> None:
        super().__init__(daemon=True)
        self.counts: Counter[str] = Counter()
        self.failures: list[str] = []
        self.max_latency_seconds = 0.0
        self._server, self._deadline = server, deadline
        self._random, self._array_rng = random.Random(index), np.random.default_rng(index)
        self._device = devices[index % len(devices)]
        self._client = server.connect()
        self._retained_buffer: tuple[thunkd.Buffer, np.ndarray] | None = None

    def run(self) -> None:
        while (start := time.monotonic()) < self._deadline:
            action = self.choose_action()
            try:
                action()
                self.counts[action.__name__] += 1
            except thunkd.DeviceLostError:
                self._retained_buffer = None
                self.counts["lost to a killed worker"] += 1
            except Exception as error:
                if isinstance(error, thunkd.InternalError) and "SIGKILL" in str(error):
                    self.counts["lost to a killed compiler"] += 1
                else:
                    self.failures.append(f"{action.__name__}: {type(error).__name__}: {error}")
            self.max_latency_seconds = max(self.max_latency_seconds, time.monotonic() - start)
        self._client.close()

    def choose_action(self) -> Callable[[], None]:
        actions = (
            self.call_affine,
            self.pipeline_launches,
            self.check_retained_buffer,
            self.transfer_array,
            self.compile_new_module,
            self.time_out_loop,
            self.reconnect,
        )
        (action,) = self._random.choices(actions, (40, 25, 25, 6, 1, 1, 2))
        return self.send_malformed_request if self._random.random() < 0.1 else action

    def compile_module(self, module: str | bytes) -> thunkd.Executable:
        return self._client.compile(module, device=self._device)

    def make_random_array(self, size: int) -> np.ndarray:
        return self._array_rng.integers(-100, 100, size).astype(np.float32)

    def call_affine(self, scale: int | None = None) -> None:
        scale, size = scale or self._random.randrange(SHARED_SCALE_COUNT), self._random.choice(SIZES)
        x, y = self.make_random_array(size), self.make_random_array(size)
        assert_result_equal(self.compile_module(modules.make_affine(scale, size))(x, y)[0], x * scale + y)

    def compile_new_module(self) -> None:
        self.call_affine(self._random.randrange(SHARED_SCALE_COUNT, 10_000))

    def pipeline_launches(self) -> None:
        executable, x = self.compile_module(modules.make_affine(1, donate=True)), self.make_random_array(4)
        total, step = (self._client.put(x, device=self._device) for _ in range(2))
        for _ in range(10):
            (total,) = executable.launch(total, step)
        assert_result_equal(total.numpy(), 11 * x)

    def check_retained_buffer(self) -> None:
        """Checks that a buffer put many requests ago has its original contents or raises DeviceLostError."""
        if self._retained_buffer:
            assert_result_equal(self._retained_buffer[0].numpy(), self._retained_buffer[1])
        x = self.make_random_array(1000)
        self._retained_buffer = self._client.put(x, device=self._device), x

    def transfer_array(self) -> None:
        x = self.make_random_array(self._random.randrange(600_000))
        assert_result_equal(self._client.put(x, device=self._device).numpy(), x)

    def time_out_loop(self) -> None:
        loop = self.compile_module(modules.LOOP)
        with expect_error(thunkd.DeadlineExceededError):
            loop.launch(1, -1, timeout=0.02)[0].wait()
        assert_result_equal(loop(7, 9)[0], modules.get_loop_result(7, 9))

    def reconnect(self) -> None:
        self._client.close()
        self._client, self._retained_buffer = self._server.connect(), None

    def send_malformed_request(self) -> None:
        text, kind = modules.make_affine(), self._random.randrange(4)
        with expect_error(thunkd.InvalidModuleError, thunkd.InvalidArgumentError, thunkd.UnsupportedError):
            if kind == 0:
                self.compile_module(self._random.randbytes(200))
            elif kind == 1:
                self.compile_module(text[: self._random.randrange(len(text))])
            elif kind == 2:
                self.compile_module(text.replace("m = f32[4]", f"m = f32[{self._random.randrange(5, 1000)}]"))
            else:
                buffer = self._client.put(self.make_random_array(4), device=self._device)
                self.compile_module(modules.make_affine(1, donate=True))(buffer, buffer)


class DisruptiveUser(ClientThread):
    """A client of the host that repeats the action named `action_name`."""

    ACTION_NAMES = ("stall_uploads", "ignore_responses", "interrupt_client", "load_executables")

    def __init__(self, server: Server, index: int, deadline: float, action_name: str) -> None:
        super().__init__(server, index, ["host:0"], deadline)
        self._action_name = action_name
        self._load_indices = itertools.count()

    def choose_action(self) -> Callable[[], None]:
        return getattr(self, self._action_name)

    @contextlib.contextmanager
    def open_stream(self) -> Iterator[RawStream]:
        try:
            with self._server.open_channel() as channel, RawStream(channel) as stream:
                yield stream
        except grpc.RpcError as error:
            if dict(error.trailing_metadata()).get("thunkd-error") == "DeviceLostError":
                raise thunkd.DeviceLostError(error.details()) from None
            raise

    def stall_uploads(self) -> None:
        with self.open_stream() as stream:
            stream.start_partial_uploads(64, timeout=STALL_SECONDS)
            error_kinds = {stream.receive().error.kind for _ in range(64)}
            if error_kinds != {"DeadlineExceededError"}:
                raise SoakError(f"stalled uploads ended with {error_kinds}, not DeadlineExceededError")

    def ignore_responses(self) -> None:
        with self.open_stream() as stream:
            stream.send_invalid_calls(message_count=8)
            time.sleep(5 * STALL_SECONDS)

    def interrupt_client(self) -> None:
        command = [sys.executable, "-c", INTERRUPTED_PROGRAM, self._server.address]
        root = Path(__file__).parents[1]
        with subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            assert process.stdout
            try:
                process.stdout.readline()
                time.sleep(self._random.uniform(0, STALL_SECONDS))
                process.send_signal(self._random.choice([signal.SIGINT, signal.SIGKILL]))
                process.wait(HANG_TIMEOUT_SECONDS)
            finally:
                process.kill()
        time.sleep(STALL_SECONDS)

    def load_executables(self) -> None:
        scales = [-1 - next(self._load_indices) % LOADED_MODULE_COUNT for _ in range(LOADS_AT_ONCE)]
        with ThreadPoolExecutor(LOADS_AT_ONCE) as pool:
            executables = list(pool.map(self.compile_module, map(modules.make_affine, scales)))
        x = self.make_random_array(4)
        assert_result_equal(executables[-1](x, x)[0], x * scales[-1] + x)
        self.counts["executables loaded"] += len(executables)


@contextlib.contextmanager
def expect_error(*errors: type[Exception]) -> Iterator[None]:
    with contextlib.suppress(*errors):
        yield
        raise SoakError("a request that should have been rejected succeeded")


def get_resource_usage(pid: int) -> tuple[float, int, int]:
    """Resident MiB, open descriptors and memory mappings."""
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    mapping_count = Path(f"/proc/{pid}/maps").read_bytes().count(b"\n")
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20, len(os.listdir(f"/proc/{pid}/fd")), mapping_count


def inject_process_kills(
    server: Server, deadline: float, mean_kill_interval: float
) -> tuple[list[tuple[float, ...]], int]:
    """Kills random child processes of `server` until `deadline`.

    Returns samples of the total resource usage of its processes, and the number of kills.
    """
    rng, samples, kill_count = random.Random(0), [], 0
    while time.monotonic() < deadline:
        time.sleep(0.5)
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            children = get_child_pids(server.pid)
            samples.append(tuple(map(sum, zip(*map(get_resource_usage, [server.pid, *children]), strict=True))))
            if rng.random() < 0.5 / mean_kill_interval:
                os.kill(rng.choice(children), signal.SIGKILL)
                kill_count += 1
    return samples, kill_count


def find_resource_leaks(samples: list[tuple[float, ...]]) -> list[str]:
    """Compares the second quarter of `samples` with the last.

    Uses the upper quartile, because a process that was just killed lowers the totals.
    """
    quarter, failures = len(samples) // 4, []
    for name, values in zip(("memory (MiB)", "descriptors", "mappings"), zip(*samples, strict=True), strict=True):
        early, late = (statistics.quantiles(period)[2] for period in (values[quarter : 2 * quarter], values[-quarter:]))
        print(f"{name}: {early:.0f} in the second quarter, {late:.0f} in the last")
        if late > early * MAX_GROWTH_RATIO:
            failures.append(f"{name} grew")
    return failures


def run_soak_test(server: Server, options: argparse.Namespace) -> list[str]:
    with server.connect() as client:
        devices = [device.name for device in client.devices()]
    deadline = time.monotonic() + 60 * options.minutes
    threads = [ClientThread(server, index, devices, deadline) for index in range(options.clients)]
    threads += [DisruptiveUser(server, len(threads), deadline, name) for name in DisruptiveUser.ACTION_NAMES]
    for thread in threads:
        thread.start()
    samples, kill_count = inject_process_kills(server, deadline, options.kill_every)
    for thread in threads:
        thread.join(max(deadline + HANG_TIMEOUT_SECONDS - time.monotonic(), 0))

    counts = sum((thread.counts for thread in threads), Counter())
    action_count = counts.total() - counts["executables loaded"]
    print(
        f"{len(threads)} clients on {', '.join(devices)} for {options.minutes:g} minutes; {kill_count} processes killed"
    )
    print(", ".join(f"{count} {name}" for name, count in counts.most_common()))
    print(f"the slowest of {action_count} actions took {max(thread.max_latency_seconds for thread in threads):.1f} s")
    failures = [failure for thread in threads for failure in thread.failures] + find_resource_leaks(samples)
    failures += [
        "a client hung" for thread in threads if thread.is_alive() or thread.max_latency_seconds > HANG_TIMEOUT_SECONDS
    ]
    if not failures:
        wait_until(lambda: server.is_ready() and server.get_metric("sessions") == 0)
        print(f"afterwards the frontend has {get_resource_usage(server.pid)[1]} descriptors and no session")
    return failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--gpus", type=int, default=1)
    parser.add_argument("--kill-every", type=float, default=15, metavar="SECONDS", help="on average")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, Server(directory, gpus=options.gpus) as server:
        failures = run_soak_test(server, options)
    for failure, count in Counter(failures).most_common(20):
        print(f"FAILED {count} times: {failure}")
    print("failed" if failures else "passed: no wrong result, no hang, and no growth")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
