"""Every opcode has every rule."""

import numpy as np
import pytest

from tests.hlo import supported
from tests.hlo.modules import EVERY_OPCODE
from thunkd_proto.dtypes import DType
from thunkd_server.hlo import builder, evaluator, shape_inference
from thunkd_server.hlo.importer import proto_attributes
from thunkd_server.hlo.loader import load_module
from thunkd_server.hlo.opcodes import OPCODES
from thunkd_server.hlo.text import attribute_table

PUBLIC_OPCODES = {name for name, opcode in OPCODES.items() if not opcode.is_internal}


def test_each_opcode_has_shape_inference_and_an_evaluator_rule():
    assert shape_inference.RULES.keys() == OPCODES.keys()
    assert sorted([*evaluator.RULES, *evaluator.CALLING_RULES, "parameter"]) == sorted(OPCODES)


def test_each_attribute_can_be_read_in_both_forms():
    for name, opcode in OPCODES.items():
        text_attributes = {field.attr for field in attribute_table.FIELDS[name].values()}
        assert text_attributes == opcode.attrs.keys() - {"number", "literal"}, name
    assert {name for name in PUBLIC_OPCODES if OPCODES[name].attrs} - proto_attributes.IMPORTERS.keys() == {
        "constant",
        "custom-call",
    }


def test_the_sample_module_holds_every_opcode():
    module = load_module(EVERY_OPCODE.encode())
    used = {
        instruction.opcode
        for computation in module.get_computations()
        for instruction in computation.get_instructions()
    }
    assert PUBLIC_OPCODES - used == {"fma", "exp2", "log2", "mulhi", "domain"}  # which not every release of XLA knows


def test_the_builder_infers_shapes_and_fills_in_defaults():
    x = builder.constant(np.zeros((2, 3)), DType.F32)
    top_k = builder.create_instruction("topk", x, k=2)
    assert (str(top_k.shape), top_k.attrs) == ("(f32[2,2], s32[2,2])", {"k": 2, "largest": True})
    for attrs in ({}, {"k": 2, "smallest": True}):
        with pytest.raises(TypeError, match="topk takes the attributes"):
            builder.create_instruction("topk", x, **attrs)


def test_supported_md_is_up_to_date():
    assert supported.OUTPUT_PATH.read_text() == supported.render_page(), "run: python -m tests.hlo.supported"
