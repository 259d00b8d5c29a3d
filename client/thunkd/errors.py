"""thunkd's error classes. The server raises these, and the client re-raises the same class."""


class Error(Exception):
    """The base of all thunkd errors."""


class InvalidModuleError(Error):
    """The module is malformed: it cannot be read, or a shape or attribute is wrong."""


class UnsupportedError(Error):
    """The module or request is valid but uses something that thunkd does not run."""


class InvalidArgumentError(Error):
    """An argument has the wrong shape, type or value."""


class NotFoundError(Error):
    """No such handle, device or prebuilt executable."""


class LimitError(Error):
    """A configured limit was reached. The message names it."""


class OutOfMemoryError(Error):
    """The device, or the client's machine, has too little free memory. The message gives the sizes."""


class CancelledError(Error):
    """The work was stopped before it finished."""


class DeadlineExceededError(CancelledError):
    """The work was stopped because its time ran out."""


class ExecutionError(Error):
    """A run failed, for instance in a library or a custom call. The device is still usable."""


class DeviceLostError(Error):
    """The device faulted or its worker died. Its buffers are lost."""


class CorruptExecutableError(Error):
    """A stored executable or bundle is damaged, or of a format version that this release does not know."""


class InternalError(Error):
    """A fault in thunkd itself."""


class UnavailableError(Error):
    """The server cannot be reached, or is starting or stopping."""


class UnauthenticatedError(Error):
    """The server requires a token or a certificate, and received no valid one."""


def create_error(kind: str, message: str) -> Error:
    """The error whose class has the name `kind`."""
    return _ERROR_CLASSES.get(kind, Error)(message)


def get_public_class(error: Error) -> type[Error]:
    """The nearest base class that this module defines. A client knows none of the server's subclasses."""
    return next(base for base in type(error).__mro__ if _ERROR_CLASSES.get(base.__name__) is base)


_ERROR_CLASSES = {name: kind for name, kind in globals().items() if isinstance(kind, type) and issubclass(kind, Error)}
