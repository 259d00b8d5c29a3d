"""A Session stream that a test drives message by message."""

import queue

from thunkd_proto import service_pb2 as pb
from thunkd_proto.service_pb2_grpc import ThunkdStub


class RawStream:
    def __init__(self, channel):
        self._requests = queue.SimpleQueue()
        self.send(open={})
        self._call = ThunkdStub(channel).Session(iter(self._requests.get, None))
        self.opened = self.receive().opened

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._call.cancel()
        self._requests.put(None)

    def send(self, **fields):
        self._requests.put(pb.SessionRequest(**fields))

    def receive(self):
        return next(self._call)

    def count_unsent(self):
        return self._requests.qsize()

    def compile_module(self, module, handle):
        self.send(chunk=module.encode(), compile={"id": handle, "executable": handle, "module_size": len(module)})
        return self.receive()

    def start_partial_uploads(self, count, timeout=0):
        for command_id in range(1, count + 1):
            command = pb.CompileCommand(id=command_id, executable=command_id, module_size=100, timeout=timeout)
            self.send(chunk=b"Hlo", compile=command)

    def send_invalid_calls(self, message_count, commands_per_message=4096):
        for first_id in range(1, 1 + message_count * commands_per_message, commands_per_message):
            command_ids = range(first_id, first_id + commands_per_message)
            self.send(commands=[pb.Command(id=each, reply=True, launch={"executable": 1}) for each in command_ids])
