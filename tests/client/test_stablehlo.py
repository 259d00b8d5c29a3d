import sys

import jax
import numpy as np
import pytest

import thunkd

X = np.arange(3, dtype=np.float32)


@pytest.fixture(scope="module")
def forms():
    function = jax.jit(lambda x: (x * 2, x.sum()))
    exported, lowered = jax.export.export(function)(X), function.lower(X)
    return {
        "text": lowered.as_text(),
        "text with locations": "// a comment\n" + exported.mlir_module(),
        "bytecode": exported.mlir_module_serialized,
        "artifact": exported.serialize(),
        "exported": exported,
        "lowered": lowered,
    }


@pytest.mark.parametrize("form", ["text", "text with locations", "bytecode", "artifact", "exported", "lowered"])
def test_stablehlo_is_converted(client, forms, form):
    assert [result.tolist() for result in client.compile(forms[form])(X)] == [[0, 2, 4], 3]


def test_a_lowered_function_keeps_the_arrays_that_it_closes_over(client):
    tables = np.arange(3000, dtype=np.float32), jax.numpy.arange(4000).astype("bfloat16")
    function = jax.jit(lambda index, x: (*(jax.numpy.take(table, index) for table in tables), x + 1), donate_argnums=1)
    lowered = function.lower(0, X)
    text, executable = lowered.as_text(), client.compile(lowered)
    assert [result.tolist() for result in executable(7, X)] == [7, 7, [1, 2, 3]]
    assert (executable.donated, lowered.as_text()) == ((1,), text)
    assert client.compile(jax.jit(lambda: jax.numpy.max(tables[0])).lower())()[0] == 2999


@pytest.mark.parametrize("form", ["text", "bytecode", "artifact"])
def test_truncated_stablehlo_is_an_invalid_module(client, forms, form):
    with pytest.raises(thunkd.InvalidModuleError):
        client.compile(forms[form][: len(forms[form]) // 2])


def test_without_jax_the_error_names_the_extra(client, forms, monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    with pytest.raises(thunkd.UnsupportedError, match=r"thunkd\[jax\]"):
        client.compile(forms["text"])
