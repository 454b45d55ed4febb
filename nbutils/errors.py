"""Errors about the set-up rather than the code, for which a traceback would only hide the remedy."""


class _OneLine:
    def _render_traceback_(self) -> list[str]:
        """IPython shows these lines in place of the traceback."""
        return [str(self)]


class MissingExtraError(_OneLine, ModuleNotFoundError):
    """An optional library is not installed."""


class UnavailableError(_OneLine, FileNotFoundError):
    """Neither the hub nor this machine has the model."""
