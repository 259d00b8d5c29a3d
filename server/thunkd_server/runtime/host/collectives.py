"""Collectives among host devices. Operands are exchanged in chunks, through shared-memory staging buffers."""

import functools
import hashlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from thunkd_server.executable.collectives import DEVICE_ID_CALL_TARGET
from thunkd_server.runtime.clique import STAGING_BYTES, Clique
from thunkd_server.runtime.host.custom_calls import ArrayFunction

Arrays = Sequence[np.ndarray]
BackendConfig = Mapping[str, Any]

ReceiveCallback = Callable[[int, slice, list[np.ndarray]], None]
"""Gets an operand's index, a range of its columns, and that range of the operand of each source."""

_REDUCTIONS = {"add": np.add, "multiply": np.multiply, "maximum": np.maximum, "minimum": np.minimum}
_ALIGNMENT = 64


def bind_collectives(get_clique: Callable[[], Clique]) -> dict[str, ArrayFunction]:
    """`get_clique` returns the clique of the current run."""

    def bind_clique(collective: Callable[[Clique, Arrays, Arrays, BackendConfig], None]) -> ArrayFunction:
        return lambda operands, results, settings: collective(get_clique(), operands, results, settings)

    return {name: bind_clique(collective) for name, collective in _COLLECTIVES.items()}


def _plan_chunks(matrices: Arrays) -> Iterator[list[tuple[int, slice, int]]]:
    """Yields the chunks that fill the staging buffer in each iteration: (operand index, column range, byte offset)."""
    chunks: list[tuple[int, slice, int]] = []
    used_bytes = 0
    for index, matrix in enumerate(matrices):
        column_bytes, start = len(matrix) * matrix.itemsize, 0
        while start < matrix.shape[1]:
            if used_bytes + column_bytes > STAGING_BYTES:
                yield chunks
                chunks, used_bytes = [], 0
            count = min(matrix.shape[1] - start, (STAGING_BYTES - used_bytes) // column_bytes)
            chunks.append((index, slice(start, start + count), used_bytes))
            start, used_bytes = start + count, used_bytes + count * column_bytes
            used_bytes += -used_bytes % _ALIGNMENT
    yield chunks


def _exchange_chunks(
    clique: Clique,
    collective_id: object,
    matrices: Arrays,
    peers: Collection[int],
    sources: Sequence[int],
    receive_chunks: ReceiveCallback,
) -> None:
    """`matrices` are the operands, one row per destination chunk.

    `peers` are all ranks that this one exchanges with.
    """
    rendezvous_key = hashlib.sha256(
        repr([collective_id, [(matrix.shape, matrix.dtype.name) for matrix in matrices]]).encode()
    ).digest()

    def view_staged(rank: int, index: int, columns: slice, offset: int) -> np.ndarray:
        matrix = matrices[index]
        return np.ndarray(
            (len(matrix), columns.stop - columns.start), matrix.dtype, clique.get_staging_buffer(rank).data, offset
        )

    for chunks in _plan_chunks(matrices):
        for index, columns, offset in chunks:
            view_staged(clique.rank, index, columns, offset)[...] = matrices[index][:, columns]
        clique.begin_exchange(peers, rendezvous_key)
        for index, columns, offset in chunks:
            receive_chunks(index, columns, [view_staged(source, index, columns, offset) for source in sources])
        clique.end_exchange(peers)


def _run_group_collective(
    clique: Clique, operands: Arrays, results: Arrays, settings: BackendConfig, *, scatters: bool, reduces: bool
) -> None:
    """If `scatters`, the operand has one chunk per rank.

    Received chunks are reduced if `reduces`, else concatenated.
    """
    group = clique.find_replica_group(settings["groups"])
    row = group.index(clique.rank) if scatters else 0

    def receive_chunks(index: int, columns: slice, matrices: list[np.ndarray]) -> None:
        chunks = [matrix[row] for matrix in matrices]
        if reduces:
            _reduce_chunks(_REDUCTIONS[settings["reduction"]], chunks, results[index].reshape(-1)[columns])
        else:
            np.stack(chunks, out=results[index].reshape(len(group), -1)[:, columns])

    matrices = [operand.reshape(len(group) if scatters else 1, -1) for operand in operands]
    _exchange_chunks(clique, (scatters, settings), matrices, group, group, receive_chunks)


def _reduce_chunks(combine: np.ufunc, chunks: Arrays, result: np.ndarray) -> None:
    """Reduces in group order, so that all ranks get identical bits. 16-bit floats accumulate in f32 and round once."""
    accumulator = np.empty(result.shape, np.float32) if result.itemsize == 2 else result
    accumulator[...] = chunks[0]
    with np.errstate(all="ignore"):
        for chunk in chunks[1:]:
            combine(accumulator, chunk, out=accumulator)
        if accumulator is not result:
            result[...] = accumulator


def _run_collective_permute(clique: Clique, operands: Arrays, results: Arrays, settings: BackendConfig) -> None:
    sources = [source for source, target in settings["pairs"] if target == clique.rank]
    targets = [target for source, target in settings["pairs"] if source == clique.rank]

    def receive_chunks(index: int, columns: slice, matrices: list[np.ndarray]) -> None:
        results[0].reshape(-1)[columns] = matrices[0][0] if matrices else 0

    _exchange_chunks(clique, settings, [operands[0].reshape(1, -1)], {*sources, *targets}, sources, receive_chunks)


def _write_device_id(clique: Clique, operands: Arrays, results: Arrays, settings: BackendConfig) -> None:
    results[0][...] = clique.rank


_COLLECTIVES: dict[str, Callable[[Clique, Arrays, Arrays, BackendConfig], None]] = {
    "all-reduce": functools.partial(_run_group_collective, scatters=False, reduces=True),
    "reduce-scatter": functools.partial(_run_group_collective, scatters=True, reduces=True),
    "all-gather": functools.partial(_run_group_collective, scatters=False, reduces=False),
    "all-to-all": functools.partial(_run_group_collective, scatters=True, reduces=False),
    "collective-permute": _run_collective_permute,
    DEVICE_ID_CALL_TARGET: _write_device_id,
}
