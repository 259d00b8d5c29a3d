"""Minimizes a failing case. Every remaining instruction keeps its value, so the results stay exact."""

import numpy as np

from tests.fuzz.generator import build_case
from tests.support.run import parse_hlo
from thunkd_server.compiler.passes.rewriter import replace_instructions
from thunkd_server.hlo.builder import parameter
from thunkd_server.hlo.evaluator import evaluate_instruction


class _EditableCase:
    """A parsed case that can be modified once."""

    def __init__(self, case):
        module = parse_hlo(case.hlo)
        self.entry, self.order = module.entry, module.entry.get_instructions()
        self.arguments = dict(zip(self.entry.parameters, case.arrays, strict=True))
        self.donated = [self.entry.parameters[donation.parameter] for donation in module.donations]

    def case(self, results=None):
        return build_case(results or self.entry.root.operands, self.arguments, self.donated)


def _generate_smaller_cases(case):
    editable = _EditableCase(case)
    values = dict(editable.arguments)
    for instruction in editable.order[len(values) :]:
        values[instruction] = evaluate_instruction(instruction, [values[node] for node in instruction.operands])
    computed = [
        (index, values[node])
        for index, node in enumerate(editable.order)
        if not node.shape.is_tuple and any(operand.opcode != "constant" for operand in node.operands)
    ]
    results = editable.entry.root.operands
    for index in range(len(results) if len(results) > 1 else 0):
        yield editable.case(results[:index] + results[index + 1 :])
    if editable.donated:
        yield build_case(results, editable.arguments)
    for index, _ in computed:
        if editable.order[index] not in results:
            yield editable.case([editable.order[index]])
    for index, value in reversed(computed):
        editable = _EditableCase(case)
        new_parameter = parameter(0, editable.order[index].shape)
        editable.arguments[new_parameter] = np.array(value, order="C")
        replace_instructions(editable.entry, {editable.order[index]: new_parameter})
        yield editable.case()


def shrink_case(case, is_failing):
    while smaller := next(filter(is_failing, _generate_smaller_cases(case)), None):
        case = smaller
    return case
