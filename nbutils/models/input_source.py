"""Records where the inputs of a check came from: the user, the model's own processor, or a guess."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class InputSource:
    """Where a check's inputs came from. `guessed` names those that are only random numbers.

    A repair is made without the last `held_back` samples, and then verified on them.
    """

    origin: Literal["user", "generated", "guessed"] = "user"
    generated: tuple[str, ...] = ()
    guessed: tuple[str, ...] = ()
    held_back: int = 0
    missing: tuple[str, ...] = ()  # optional inputs that could not be generated

    def __str__(self) -> str:
        guesses = f"GUESSED at random for {', '.join(self.guessed)}, so give real ones to be sure"
        parts = [*self.generated, *([guesses] if self.guessed else [])]
        parts += [
            f"NO {name}, as the folder has no processor for it, so give your own" for name in self.missing
        ]
        return f"Inputs: {'; '.join(parts) or 'yours'}."


def generated_from(*descriptions: str, guessed: Collection[str] = (), held_back: int = 0) -> InputSource:
    origin: Any = "guessed" if guessed else "generated"
    return InputSource(origin, tuple(filter(None, descriptions)), tuple(sorted(guessed)), held_back)
