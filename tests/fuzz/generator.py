"""Generates random valid modules with their inputs, deterministically from a seed."""

import random as randomness
from dataclasses import dataclass

from tests.fuzz import data
from tests.fuzz.scope import EntryScope
from tests.fuzz.steps import control_flow, data_movement, dots, elementwise, indexing, reductions
from thunkd_server.compiler.passes.op_builder import make_tuple
from thunkd_server.hlo.ir import Computation, InputOutputAlias, Module, get_post_order
from thunkd_server.hlo.printer import print_module

STEPS = elementwise.STEPS | data_movement.STEPS | indexing.STEPS | reductions.STEPS | dots.STEPS | control_flow.STEPS


@dataclass(frozen=True)
class FuzzCase:
    hlo: str
    arrays: list


def build_case(results, arguments, donated=()):
    """The module that computes `results`. `arguments` has the array of each parameter; unused ones are dropped."""
    root = make_tuple(results)
    parameters = [instruction for instruction in get_post_order([root]) if instruction.opcode == "parameter"]
    donations, unaliased = [], list(range(len(results)))
    for parameter_number, parameter in enumerate(parameters):
        parameter.attrs = {"number": parameter_number}
        if parameter in donated:
            output = next((index for index in unaliased if results[index].shape == parameter.shape), None)
            unaliased = [index for index in unaliased if index != output]
            donations.append(InputOutputAlias(parameter_number, (), None if output is None else (output,)))
    module = Module(Computation(tuple(parameters), root), "fuzz", tuple(donations))
    return FuzzCase(print_module(module), [arguments[parameter] for parameter in parameters])


def generate_case(seed, max_size):
    """`max_size` is the approximate maximum element count of an array."""
    random = randomness.Random(seed)
    # Swarm testing: favoring a few step kinds per module makes their combinations far more frequent.
    steps = {step: weight * random.choice([0.1, 0.3, 1, 4]) for step, weight in STEPS.items()}
    scope = EntryScope(random, data.random_size(random, max_size), steps)
    scope.values.append(scope.create_value(data.random_type(random), data.random_dims(random, scope.size)))
    step_count = 30 if scope.with_probability(0.02) else random.choice([1, 2, 2, 3, 3, 4, 5, 7, 10])
    scope.run_steps(step_count if scope.size <= 50_000 else random.randint(1, 3))
    nodes = [x.instruction for x in scope.values]
    used = {operand for instruction in get_post_order(nodes) for operand in instruction.operands}
    results = [node for node in nodes if node not in used or scope.with_probability(0.12)][-max(5, step_count // 2) :]
    results = scope.shuffle_items(
        [*results, *scope.sample_subset(results, 0.04), *(x.instruction for x in scope.result_only_values)]
    )
    return build_case(results, scope.arguments, scope.sample_subset(scope.arguments, random.choice([0, 0, 0.5, 1])))
