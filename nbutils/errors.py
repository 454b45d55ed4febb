"""The errors that nbutils raises for a problem with the user's input, model or machine.

Each is also the built-in exception that a caller would catch. A notebook shows only its message.
"""


class UserError(Exception):
    def _render_traceback_(self) -> list[str]:
        """IPython shows these lines in place of the traceback."""
        return [str(self)]


class InputError(UserError, ValueError):
    """An argument, a model or a file cannot be used."""


class InputTypeError(UserError, TypeError):
    """An argument has the wrong type."""


class RepairError(InputError):
    """No repair makes this model right in float16. The message names the node and what to do instead."""


class ExecutionError(UserError, RuntimeError):
    """A device, a compiler or another library could not do the work."""


class OutOfMemoryError(UserError, MemoryError):
    """The work needs more memory than the machine or the device has."""


class NonFiniteError(UserError, FloatingPointError):
    """A result holds NaN or infinity."""


class StorageError(UserError, OSError):
    """A file cannot be written."""


class TargetExistsError(StorageError, FileExistsError):
    """Writing would overwrite something."""


class AccessError(StorageError, PermissionError):
    """The user may not write there."""


class UnavailableError(UserError, FileNotFoundError):
    """A file or a model is neither on this machine nor on the hub."""


class NotAFolderError(UnavailableError, NotADirectoryError):
    """The name is that of a file."""


class MissingExtraError(UserError, ModuleNotFoundError):
    """An optional library is missing, or has a version that does not work."""


class ExpectationError(UserError, AssertionError):
    """A notebook's claim or precondition is false."""


def expect(condition: object, message: str) -> None:
    """An `assert` for notebooks: the reader sees `message`, and no traceback."""
    if not condition:
        raise ExpectationError(message)


def last_line(error: BaseException) -> str:
    """Long messages, such as OpenVINO's, start with source locations and end with the cause."""
    lines = [line.strip() for line in str(error).splitlines() if any(map(str.isalpha, line))]
    return lines[-1] if lines else type(error).__name__
