"""`jit`, which runs a JAX function on a thunkd server. It needs the `jax` extra."""

import importlib.util

if importlib.util.find_spec("jax") is None:
    raise ModuleNotFoundError('thunkd.jax needs JAX: install thunkd with its `jax` extra, as in pip install ".[jax]"')

from thunkd.jax.array import Array
from thunkd.jax.devices import mesh
from thunkd.jax.function import Function, jit
from thunkd.jax.placement import default_client, device_put

__all__ = ["Array", "Function", "default_client", "device_put", "jit", "mesh"]
