"""Wraps every gRPC method with authentication, a request id, metrics, and error-to-status conversion."""

import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import grpc
from google.protobuf import descriptor, message_factory
from google.protobuf.message import DecodeError

from thunkd import errors
from thunkd_proto import service_pb2 as pb
from thunkd_proto import wire
from thunkd_server.service import metrics
from thunkd_server.service.admission import RequestContext
from thunkd_server.service.auth import Authenticator
from thunkd_server.service.error_conversion import to_error

_STATUS_CODES = {
    errors.InvalidModuleError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.InvalidArgumentError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.UnsupportedError: grpc.StatusCode.UNIMPLEMENTED,
    errors.NotFoundError: grpc.StatusCode.NOT_FOUND,
    errors.LimitError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.OutOfMemoryError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.CancelledError: grpc.StatusCode.CANCELLED,
    errors.DeadlineExceededError: grpc.StatusCode.DEADLINE_EXCEEDED,
    errors.ExecutionError: grpc.StatusCode.ABORTED,
    errors.DeviceLostError: grpc.StatusCode.ABORTED,
    errors.CorruptExecutableError: grpc.StatusCode.DATA_LOSS,
    errors.UnavailableError: grpc.StatusCode.UNAVAILABLE,
    errors.UnauthenticatedError: grpc.StatusCode.UNAUTHENTICATED,
}
_HANDLER_FACTORIES = {
    (False, False): grpc.unary_unary_rpc_method_handler,
    (False, True): grpc.unary_stream_rpc_method_handler,
    (True, False): grpc.stream_unary_rpc_method_handler,
    (True, True): grpc.stream_stream_rpc_method_handler,
}
_NO_DEADLINE_SECONDS = 1e9  # gRPC reports the lack of a deadline as a huge one


@dataclass(frozen=True)
class RpcContext:
    context: grpc.ServicerContext
    identity: str  # the name of its token or certificate; empty if authentication is disabled
    request_context: RequestContext


def create_service_handler(
    authenticator: Authenticator, methods: dict[str, Callable[[Any, RpcContext], Any]]
) -> grpc.GenericRpcHandler:
    """Builds the handler for service.proto. The Session stream's method receives and yields serialized messages."""
    service = pb.DESCRIPTOR.services_by_name["Thunkd"]
    handlers = {
        method.name: _create_method_handler(authenticator, method, methods[method.name]) for method in service.methods
    }
    return grpc.method_handlers_generic_handler(service.full_name, handlers)


def _create_method_handler(
    authenticator: Authenticator, method: descriptor.MethodDescriptor, implementation: Callable[[Any, RpcContext], Any]
) -> Any:
    rpc, is_raw = method.name.removesuffix("Chunks"), method.name == "Session"
    request_type = message_factory.GetMessageClass(method.input_type)

    def parse_request(data: bytes) -> Any:
        try:
            return data if is_raw else request_type.FromString(data)
        except DecodeError:
            raise errors.InvalidArgumentError(f"the message is not a {method.input_type.name}") from None

    def stream_responses(request: Any, context: grpc.ServicerContext) -> Iterator[bytes]:
        start, request_id, identity = time.monotonic(), secrets.token_hex(6), ""
        metrics.requests[rpc].inc()
        try:
            identity = authenticator.authenticate(context)
            remaining_seconds = context.time_remaining()
            request_context = RequestContext(
                request_id,
                remaining_seconds if remaining_seconds < _NO_DEADLINE_SECONDS else None,
                "deadline",
                context.is_active,
            )
            if not is_raw:
                request = map(parse_request, request) if method.client_streaming else parse_request(request)
            result = implementation(request, RpcContext(context, identity, request_context))
            if is_raw:
                yield from result
                return  # a session's duration is not recorded as request latency
            for response in result if method.server_streaming else [result]:
                yield response.SerializeToString()
        except grpc.RpcError:
            error: errors.Error = errors.CancelledError("the request was cancelled")
        except Exception as exception:
            error = to_error(exception)
        else:
            metrics.record_response(rpc, start, request_id, identity)
            return
        metrics.record_response(rpc, start, request_id, identity, error)
        _abort_rpc(context, error, request_id)

    def response(request: Any, context: grpc.ServicerContext) -> bytes:
        (single_response,) = stream_responses(request, context)
        return single_response

    handler_factory = _HANDLER_FACTORIES[method.client_streaming, method.server_streaming]
    return handler_factory(stream_responses if method.server_streaming else response)


def _abort_rpc(context: grpc.ServicerContext, error: errors.Error, request_id: str) -> NoReturn:
    context.set_trailing_metadata(((wire.ERROR_METADATA, type(error).__name__), ("thunkd-request-id", request_id)))
    context.abort(_STATUS_CODES.get(type(error), grpc.StatusCode.INTERNAL), str(error))
    raise AssertionError("abort raises")
