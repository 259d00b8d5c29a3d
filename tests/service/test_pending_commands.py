"""Which unfinished launches nobody can observe, and which replies a failed launch decides."""

import types

import pytest

from thunkd_proto import service_pb2 as pb
from thunkd_server.service import session_channel
from thunkd_server.service.pending_commands import (
    ExecutableTraits,
    PendingCommands,
    find_dependent_replies,
    find_dropped_launches,
)

PURE, PAIR, EFFECTFUL, UNKNOWN = 101, 102, 103, 104
EXECUTABLES = {PURE: ExecutableTraits(1, False), PAIR: ExecutableTraits(2, False), EFFECTFUL: ExecutableTraits(1, True)}


def build_launch(result, *arguments, executable=PURE, **fields):
    """The command's id is its first result's handle."""
    launch = pb.LaunchCommand(executable=executable, arguments=arguments, first_result=result)
    return pb.Command(id=result, launch=launch, **fields)


def build_release(*handles):
    return pb.Command(release=handles)


@pytest.mark.parametrize(
    ("commands", "expected"),
    [
        ([build_launch(1)], []),
        ([build_launch(1), build_release(1)], [1]),
        ([build_launch(1, reply=True), build_release(1)], []),
        ([build_launch(1), pb.Command(fetch=1, reply=True), build_release(1)], []),
        ([build_launch(1, executable=PAIR), build_release(1)], []),
        ([build_launch(1, executable=PAIR), build_release(1, 2)], [1]),
        ([build_launch(1), build_launch(2, 1), build_release(1)], []),
        ([build_launch(1), build_launch(2, 1), build_release(1, 2)], [1, 2]),
        ([build_launch(1), build_launch(2, 1, executable=EFFECTFUL), build_release(1, 2)], []),
        ([build_launch(1), build_launch(2, 1, executable=UNKNOWN), build_release(1, 2)], []),
        ([build_launch(1), build_launch(2, release=[1]), pb.Command(wait=2)], [1]),
    ],
)
def test_dropped_launches(commands, expected):
    assert find_dropped_launches(commands, EXECUTABLES) == expected


def test_replies_that_depend_on_a_failed_launch():
    waits = [pb.Command(id=10 + handle, wait=handle, reply=True) for handle in (1, 2, 3)]
    commands = [build_launch(1), build_launch(2, 1), build_launch(3), *waits]
    assert find_dependent_replies(commands, EXECUTABLES, 1, [1]) == [11, 12]


def test_finished_commands_and_released_executables_are_forgotten():
    counters = [0, 0, 0]
    pending = PendingCommands(types.SimpleNamespace(counters=counters))
    pending.add_executable(PURE, pb.ExecutableInfo())
    pending.add([build_launch(1), build_release(PURE)])
    assert pending.list_unfinished(1) == [build_release(PURE)]
    counters[session_channel.COMMANDS_DONE] = 2
    pending.add([build_launch(2)])
    assert (pending.list_unfinished(0), pending.executables) == ([build_launch(2)], {})
