"""A custom call handler for tests."""

from cuda.bindings import driver

from thunkd.errors import ExecutionError
from thunkd_proto.dtypes import DType
from thunkd_server.executable.thunks import ArrayType, BufferSlice, CustomCallThunk, ShapedSlice
from thunkd_server.runtime.cuda import custom_calls
from thunkd_server.runtime.cuda.api import call_driver


class CopyHandler(custom_calls.CustomCallHandler):
    """Copies its operand to the start of its result. `behavior` selects a trait of real handlers to imitate."""

    def __init__(self, thunk, behavior, addresses):
        self.size, self.behavior, self.addresses = thunk.operands[0].buffer.size, behavior, addresses
        self.capturable = behavior != "undeclared"
        self.fills_results = self.size == thunk.results[0].buffer.size

    def enqueue(self, stream, operands, results, workspace):
        self.addresses.append((operands[0], results[0]))
        if self.behavior == "fails":
            raise ExecutionError("the routine failed")
        if self.behavior == "waits":
            call_driver(driver.cuStreamSynchronize, stream)
        if self.behavior == "allocates":
            call_driver(driver.cuMemFreeAsync, call_driver(driver.cuMemAllocAsync, 256, stream), stream)
        if self.behavior != "idle":
            call_driver(driver.cuMemcpyDtoDAsync, results[0], operands[0], self.size, stream)


def register_handler(monkeypatch, behavior="plain"):
    """Registers the handler as "copy". Returns a list that receives each call's (operand, result) addresses."""
    addresses = []
    monkeypatch.setitem(
        custom_calls.CUSTOM_CALL_REGISTRY, "copy", lambda gpu, thunk: CopyHandler(thunk, behavior, addresses)
    )
    return addresses


def make_copy_call(source, destination):
    operand, result = (ShapedSlice(buffer, ArrayType(DType.U8, (buffer.size,))) for buffer in (source, destination))
    return CustomCallThunk("copy", (operand,), (result,), BufferSlice(0, 0, 0))
