"""Fourier transforms, by scipy.fft."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from thunkd_server.runtime.host.resources import get_usable_thread_count

_ELEMENTS_PER_THREAD = 1 << 15
_get_thread_count = functools.cache(get_usable_thread_count)


def compute_fft(operands: Sequence[np.ndarray], results: Sequence[np.ndarray], settings: Mapping[str, Any]) -> None:
    """An unnormalized FFT over all dimensions except the first."""
    import scipy.fft  # here, since the import takes longer than most compiles

    x, result, kind = operands[0], results[0], settings["kind"]
    lengths = (result if kind == "IRFFT" else x).shape[1:]
    if x.dtype == result.dtype:  # these are done in place, with no other array to allocate
        result[...] = x
        x = result
    values = getattr(scipy.fft, f"{kind.lower()}n")(
        x,
        lengths,
        norm="forward" if kind.startswith("I") else "backward",
        overwrite_x=x is result,
        workers=min(max(x.size // _ELEMENTS_PER_THREAD, 1), _get_thread_count()),
    )
    if not np.may_share_memory(values, result):
        result[...] = values
