"""A `jax.Array` whose data is on the server, and the conversion of JAX values to NumPy arrays."""

import copy
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from thunkd.client import Buffer
from thunkd.errors import InvalidArgumentError, UnsupportedError
from thunkd.jax import internals

LeafType = tuple[tuple[int, ...], Any, bool]
"""Shape, dtype and whether the type is weak: all that tracing sees of an array."""


def get_leaf_type(aval: Any) -> LeafType:
    if not isinstance(aval, jax.core.ShapedArray):
        raise UnsupportedError(f"arguments and results must be arrays, not {aval}")
    return aval.shape, aval.dtype, aval.weak_type


def is_prng_key(dtype: Any) -> bool:
    return not isinstance(dtype, np.dtype) and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def to_host(value: Any, dtype: Any) -> np.ndarray:
    """`value` as the module's parameter holds it. `dtype` is the type that JAX gives it."""
    if is_prng_key(dtype):
        return np.asarray(jax.random.key_data(value))
    if dtype == jax.dtypes.float0:
        return np.zeros(value.shape, np.bool_)
    return np.asarray(value, dtype)


class Array(jax.Array):
    """A result of `thunkd.jax.jit`. Passing it to such a function moves nothing; any other use copies it here, once."""

    __slots__ = ("_host", "_local", "buffer", "leaf_type")
    __array_priority__ = 100  # as with any jax.Array, `numpy_array + this` dispatches to JAX
    committed = _committed = False

    def __init__(self, buffer: Buffer, leaf_type: LeafType) -> None:
        self.buffer = buffer
        self.leaf_type = leaf_type
        self._host: np.ndarray | None = None
        self._local: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.leaf_type[0]

    @property
    def dtype(self) -> Any:
        return self.leaf_type[1]

    @property
    def weak_type(self) -> bool:
        return self.leaf_type[2]

    @property
    def aval(self) -> Any:
        return jax.core.ShapedArray(self.shape, self.dtype, weak_type=self.weak_type)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self.aval.size

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.buffer.nbytes

    @property
    def sharding(self) -> Any:
        """The local copy's. JAX reads it even when it needs no data, as in `jax.eval_shape`."""
        return jax.sharding.make_single_device_sharding(jax.local_devices()[0])

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def block_until_ready(self) -> "Array":
        self.buffer.wait()
        return self

    def copy_to_host_async(self) -> None:
        """Does nothing. `jax.device_get` calls it ahead of reading."""

    def delete(self) -> None:
        self._host = self._local = None
        self.buffer.release()

    def is_deleted(self) -> bool:
        return self.buffer._donated or not self.buffer._handle

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if is_prng_key(self.dtype):
            raise TypeError("a PRNG key cannot be converted to a NumPy array; use jax.random.key_data")
        return np.array(self._fetch_to_host(), dtype, copy=copy)

    def __repr__(self) -> str:
        try:
            return repr(self._to_local())
        except InvalidArgumentError:
            if not self.is_deleted():
                raise
            return f"Array({self.aval.str_short()}, deleted)"

    def __copy__(self) -> Any:
        """A copy, pickled or not, is a local array."""
        return self._to_local()

    def __reduce__(self) -> Any:
        return copy.copy, (self._to_local(),)

    def _fetch_to_host(self) -> np.ndarray:
        if self._host is None or self.is_deleted():
            host = self.buffer.numpy()
            if self.dtype == jax.dtypes.float0:
                host = np.zeros(self.shape, self.dtype)
            host.flags.writeable = False
            self._host = host
        return self._host

    def _to_local(self) -> Any:
        host = self._fetch_to_host()
        if self.dtype == jax.dtypes.float0:
            return host
        if self._local is None:
            with jax.ensure_compile_time_eval(), jax.enable_x64(True):
                local = jax.device_put(host)
                if is_prng_key(self.dtype):
                    local = jax.random.wrap_key_data(local, dtype=self.dtype)
                self._local = internals.to_weak_type(local) if self.weak_type else local
        return self._local


def _delegate_attribute(name: str, to_copy: Callable[[Array], Any]) -> None:
    setattr(Array, name, property(lambda array: getattr(to_copy(array), name)))


# Conversions come straight from the fetched bytes. All else that a jax.Array does is done by a local one.
_CONVERSIONS = "__bool__ __int__ __float__ __complex__ __index__ item tolist tobytes"
_ATTRIBUTES_MISSING_FROM_BASE = "__str__ __format__ __iter__ __dlpack__ __dlpack_device__ devices _impl _base_array"

for _name in _CONVERSIONS.split():
    _delegate_attribute(_name, np.asarray)
for _name in _ATTRIBUTES_MISSING_FROM_BASE.split():
    _delegate_attribute(_name, Array._to_local)
for _name, _member in vars(jax.Array).items():
    if _name not in vars(Array) and (not _name.startswith("_") or getattr(_member, "__isabstractmethod__", False)):
        _delegate_attribute(_name, Array._to_local)

internals.register_array_class(Array, Array._to_local)
