"""Collectives as calls of NCCL, and the communicators that they use."""

import json
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from cuda.bindings import driver
from nccl.bindings import nccl

from thunkd.errors import CancelledError, ExecutionError, LimitError
from thunkd_proto.dtypes import DType
from thunkd_server.executable.collectives import DEVICE_ID_CALL_TARGET
from thunkd_server.executable.thunks import CustomCallThunk
from thunkd_server.runtime.clique import Clique
from thunkd_server.runtime.cuda.api import Handle, call_driver
from thunkd_server.runtime.cuda.context import CudaContext
from thunkd_server.runtime.cuda.custom_calls import CustomCallHandler, convert_library_errors

_MAX_COMMUNICATORS = 32  # per clique; each holds device memory
_POLL_SECONDS = 0.00005
# All ranks are on this machine. By default NCCL listens on an external interface, and opens its RAS port.
_ENVIRONMENT_DEFAULTS = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_RAS_ENABLE": "0"}
_REVOKE_DEFAULT = 0
_BYTE_TYPE = nccl.DataType.Uint8
_TYPES = {
    DType.S8: nccl.DataType.Int8,
    DType.U8: nccl.DataType.Uint8,
    DType.S32: nccl.DataType.Int32,
    DType.U32: nccl.DataType.Uint32,
    DType.S64: nccl.DataType.Int64,
    DType.U64: nccl.DataType.Uint64,
    DType.F16: nccl.DataType.Float16,
    DType.BF16: nccl.DataType.Bfloat16,
    DType.F32: nccl.DataType.Float32,
    DType.F64: nccl.DataType.Float64,
}
_REDUCTIONS = {"add": nccl.RedOp.Sum, "multiply": nccl.RedOp.Prod, "maximum": nccl.RedOp.Max, "minimum": nccl.RedOp.Min}


class CommunicatorCache:
    """A clique's NCCL communicators, by replica group. They are non-blocking, so an abort interrupts any call."""

    def __init__(self, clique: Clique) -> None:
        self._clique = clique
        self._context = call_driver(driver.cuCtxGetCurrent)
        self._revoked_groups: set[tuple[int, ...]] = set()
        self._by_group: dict[tuple[int, ...], nccl.Comm] = {}
        self._lock = threading.Lock()
        self._error_message = ""
        self._abort_threads: list[threading.Thread] = []
        clique.abort_callbacks.append(lambda: threading.Thread(target=self._start_aborts, daemon=True).start())
        clique.cleanup.callback(self._close)

    def connect(self, group: tuple[int, ...]) -> None:
        """Every rank in `group` must call this, and all ranks must connect their groups in the same order."""
        if group in self._by_group:
            return
        if len(self._by_group) == _MAX_COMMUNICATORS:
            raise LimitError(f"the programs on these GPUs use over {_MAX_COMMUNICATORS} different groups of them")
        group_rank = group.index(self._clique.rank)
        with self._guard_call():
            unique_id = nccl.get_unique_id() if group_rank == 0 else nccl.UniqueId()
            root_id = self._clique.all_gather_bytes(group, b"connect", bytes(unique_id))[0]
            config = nccl.Config()
            config.blocking = 0
            unique_id = nccl.UniqueId.from_buffer(bytearray(root_id))
            self._by_group[group] = nccl.comm_init_rank_config(len(group), unique_id, group_rank, config)
            self._wait_until_ready(self._by_group[group])

    @contextmanager
    def group_calls(self, group: tuple[int, ...]) -> Iterator[nccl.Comm]:
        """Wraps ncclGroupStart and ncclGroupEnd: the enclosed calls become one operation on the stream."""
        with self._guard_call():
            communicator = self._by_group[group]
            nccl.group_start()
            try:
                yield communicator
            finally:
                nccl.group_end()
            try:
                self._wait_until_ready(communicator)
            except CancelledError:
                # NCCL's thread is still using the stream, whose capture the caller is about to end. Revoking joins
                # that thread. An abort would too, but it also waits for graphs that only this thread can destroy.
                self._revoked_groups.add(group)
                nccl.comm_revoke(communicator, _REVOKE_DEFAULT)
                raise

    @contextmanager
    def _guard_call(self) -> Iterator[None]:
        """After a failure a communicator can only be aborted, so every later call fails in the same way."""
        with self._lock:
            if self._error_message:
                raise ExecutionError(self._error_message)
            self._clique.raise_if_aborted()
            try:
                yield
            except nccl.NCCLError as error:
                self._clique.raise_if_aborted()
                self._error_message = f"NCCL failed: {error}"
                raise ExecutionError(self._error_message) from error

    def _wait_until_ready(self, communicator: nccl.Comm) -> None:
        while (status := nccl.comm_get_async_error(communicator)) == nccl.Result.InProgress:
            self._clique.raise_if_aborted()
            time.sleep(_POLL_SECONDS)
        nccl.check_status(status)

    def _start_aborts(self) -> None:
        """Uses a thread per communicator: ncclCommAbort blocks until the device's work ends and its graphs are
        destroyed.
        """
        with self._lock:
            while self._by_group:
                group, communicator = self._by_group.popitem()
                arguments = (self._context, communicator, group in self._revoked_groups)
                self._abort_threads.append(threading.Thread(target=_abort_communicator, args=arguments, daemon=True))
                self._abort_threads[-1].start()

    def _close(self) -> None:
        """Destroying a communicator would wait for peers, which may have died."""
        self._start_aborts()
        for thread in self._abort_threads:
            thread.join()


def _abort_communicator(context: Handle, communicator: nccl.Comm, is_revoked: bool) -> None:
    # Without a current context, NCCL's calls of the CUDA runtime would create one on GPU 0.
    driver.cuCtxSetCurrent(context)
    with suppress(nccl.NCCLError):
        # A revocation clears the abort flag when it completes.
        while is_revoked and nccl.comm_get_async_error(communicator) == nccl.Result.InProgress:
            time.sleep(_POLL_SECONDS)
    with suppress(nccl.NCCLError):
        nccl.comm_abort(communicator)


class NcclCollectiveHandler(CustomCallHandler):
    """Implements the call targets that executable/collectives.py lists."""

    capturable = True
    fills_results = True

    def __init__(self, gpu: CudaContext, thunk: CustomCallThunk) -> None:
        self._gpu = gpu
        self._thunk = thunk
        self._settings = json.loads(thunk.settings)
        for name, value in _ENVIRONMENT_DEFAULTS.items():
            os.environ.setdefault(name, value)
        with convert_library_errors("NCCL", thunk.routine, (nccl.NCCLError,)):
            nccl.get_version()

    def connect(self) -> None:
        if self._thunk.routine != DEVICE_ID_CALL_TARGET:
            self._clique.get_resource(CommunicatorCache).connect(self._replica_group)

    @property
    def _clique(self) -> Clique:
        assert self._gpu.clique
        return self._gpu.clique

    @property
    def _replica_group(self) -> tuple[int, ...]:
        return tuple(self._clique.find_replica_group(self._settings.get("groups", [range(self._clique.size)])))

    def enqueue(self, stream: int, operands: Sequence[int], results: Sequence[int], workspace: int) -> None:
        clique, call_target = self._clique, self._thunk.routine
        if call_target == DEVICE_ID_CALL_TARGET:
            call_driver(driver.cuMemsetD32Async, results[0], clique.rank, 1, stream)
            return
        group, size = self._replica_group, self._thunk.operands[0].buffer.size
        pairs = self._settings.get("pairs", ())
        if call_target == "collective-permute" and all(target != clique.rank for _, target in pairs):
            call_driver(driver.cuMemsetD8Async, results[0], 0, size, stream)
        with clique.get_resource(CommunicatorCache).group_calls(group) as communicator:
            if call_target == "all-gather":
                nccl.all_gather(operands[0], results[0], size, _BYTE_TYPE, communicator, stream)
            elif call_target == "all-to-all":
                chunk_bytes = size // len(group)
                for peer in range(len(group)):
                    nccl.send(operands[0] + peer * chunk_bytes, chunk_bytes, _BYTE_TYPE, peer, communicator, stream)
                    nccl.recv(results[0] + peer * chunk_bytes, chunk_bytes, _BYTE_TYPE, peer, communicator, stream)
            elif call_target == "collective-permute":
                for source, target in pairs:
                    if source == clique.rank:
                        nccl.send(operands[0], size, _BYTE_TYPE, target, communicator, stream)
                    if target == clique.rank:
                        nccl.recv(results[0], size, _BYTE_TYPE, source, communicator, stream)
            else:
                reduce = nccl.all_reduce if call_target == "all-reduce" else nccl.reduce_scatter
                reduction = _REDUCTIONS[self._settings["reduction"]]
                for operand, result, array in zip(operands, results, self._thunk.results, strict=True):
                    dtype = array.type.dtype
                    count = array.buffer.size // dtype.itemsize
                    reduce(operand, result, count, _TYPES[dtype], reduction, communicator, stream)
