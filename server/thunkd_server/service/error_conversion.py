"""Converts any exception to a thunkd error that can be sent to another process."""

import logging

from thunkd.errors import Error, InternalError, OutOfMemoryError, get_public_class

log = logging.getLogger(__name__)

_MAX_MESSAGE_BYTES = 2000  # gRPC rejects a status of over 8 KiB, and may triple the bytes in escaping them


def to_error(exception: BaseException) -> Error:
    """The result has no traceback, so storing it keeps no stack frames alive."""
    if isinstance(exception, Error):
        error_class, message = get_public_class(exception), str(exception)
    elif isinstance(exception, MemoryError):
        error_class, message = OutOfMemoryError, "the server is out of memory"
    else:
        log.error("internal error", exc_info=exception)
        error_class, message = InternalError, f"{type(exception).__name__}: {exception}"
    return error_class(message.encode(errors="replace")[:_MAX_MESSAGE_BYTES].decode(errors="ignore"))


def to_error_fields(error: Error) -> dict[str, str]:
    """Returns the fields of the thunkd.v1.Error message, which are also the arguments of `create_error`."""
    return {"kind": get_public_class(error).__name__, "message": str(error)}
