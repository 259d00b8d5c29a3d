from collections import Counter

import pytest
from cuda.bindings import driver

from tests.runtime.builder import ExecutableBuilder
from tests.support.run import download_array, get_device, upload_array
from thunkd_server.executable.serialization import deserialize_executable, serialize_executable
from thunkd_server.runtime.devices import open_device


@pytest.fixture
def gpu():
    """A freshly opened cuda:0: the simulator's, or under `make gpu-check` the machine's."""
    get_device("sim")
    device = open_device("cuda:0")
    yield device
    device.close()


@pytest.fixture
def build(gpu):
    return ExecutableBuilder(gpu.target)


@pytest.fixture(params=["graph", "stream"])
def graph(request):
    return request.param == "graph"


class ExecutableHarness:
    """An executable loaded on a device, after a serialization round trip."""

    def __init__(self, device, executable, arrays):
        self.device, self.executable, self.arrays = (
            device,
            deserialize_executable(serialize_executable(executable)),
            arrays,
        )
        self.program = device.load(self.executable)

    def arguments(self, arrays=None):
        return [upload_array(self.device, array) for array in arrays or self.arrays]

    def fetch(self, results):
        self.device.synchronize()
        entry_buffers = self.executable.results
        return [
            download_array(self.device, result, entry_buffer.type)
            for result, entry_buffer in zip(results, entry_buffers, strict=True)
        ]

    def run(self, arrays=None):
        """Frees nothing, so every run is at new addresses."""
        return self.fetch(self.program.launch(self.arguments(arrays)))


@pytest.fixture
def load(gpu, build):
    return lambda *thunks, graph=True: ExecutableHarness(gpu, build.finish(*thunks, graph=graph), build.arrays)


class DriverCalls(Counter):
    """Call counts by CUDA driver function name. `log` holds each call's (name, arguments, result)."""

    def __init__(self):
        super().__init__()
        self.log = []

    def clear(self):
        super().clear()
        self.log.clear()

    def named(self, *words):
        return sum(count for name, count in self.items() if any(word in name for word in words))


@pytest.fixture
def calls(monkeypatch):
    driver_calls = DriverCalls()

    def make_spy(name, function):
        def record_call(*arguments):
            returned = function(*arguments)
            driver_calls[name] += 1
            driver_calls.log.append((name, arguments, returned))
            return returned

        record_call.__name__ = name
        return record_call

    for name in dir(driver):
        if name.startswith("cu") and name[2].isupper() and not isinstance(getattr(driver, name), type):
            monkeypatch.setattr(driver, name, make_spy(name, getattr(driver, name)))
    return driver_calls


@pytest.fixture
def refuse(monkeypatch):
    """Makes the driver function `name` return the error `status` for the arguments that satisfy `when`."""

    def inject_error(name, status, when=lambda *arguments: True):
        function = getattr(driver, name)

        def call_or_fail(*arguments):
            return (
                (getattr(driver.CUresult, f"CUDA_ERROR_{status}"), None) if when(*arguments) else function(*arguments)
            )

        call_or_fail.__name__ = name
        monkeypatch.setattr(driver, name, call_or_fail)

    return inject_error
