"""Errors about the set-up rather than the code, for which a traceback would only hide the remedy."""


class UnavailableError(FileNotFoundError):
    """Neither the hub nor this machine has the model."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows these lines in place of the traceback."""
        return [str(self)]


class NotAFolderError(UnavailableError, NotADirectoryError):
    """The name is that of a file."""
