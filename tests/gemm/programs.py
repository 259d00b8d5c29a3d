"""Builders of HLO modules that hold one dot or convolution."""

import jax
import jax.numpy as jnp
from jax import lax

from tests.support.tracing import trace_hlo

NHWC = ("NHWC", "HWIO", "NHWC")
NCHW = ("NCHW", "OIHW", "NCHW")


def trace_with_shapes(function, dtype, *shapes):
    with jax.enable_x64(jnp.dtype(dtype).itemsize == 8):
        return trace_hlo(function, *(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes))


def einsum(subscripts, dtype="float32", result=None, precision=None, **sizes):
    shapes = [tuple(sizes[letter] for letter in operand) for operand in subscripts.split("->")[0].split(",")]
    return trace_with_shapes(
        lambda a, b: jnp.einsum(subscripts, a, b, preferred_element_type=result, precision=precision), dtype, *shapes
    )


def convolution(image, weights, layout=NHWC, dtype="float32", gradient=None, strides=None, padding="SAME", **options):
    """Returns the convolution, or its gradient with respect to the image (`gradient` 0) or the weights (1)."""

    def convolve(x, w):
        steps = strides or (1,) * (len(image) - 2)
        return lax.conv_general_dilated(x, w, steps, padding, dimension_numbers=layout, **options)

    if gradient is None:
        return trace_with_shapes(convolve, dtype, image, weights)
    result = jax.eval_shape(convolve, *(jax.ShapeDtypeStruct(shape, "float32") for shape in (image, weights)))
    return trace_with_shapes(
        lambda x, w, y: jax.vjp(convolve, x, w)[1](y)[gradient], dtype, image, weights, result.shape
    )


def get_kernel_variants(executable):
    return {thunk.label.split(":")[0] for thunk in executable.thunks.walk() if thunk.kind == "kernel"}
