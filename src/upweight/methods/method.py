"""What a method is."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from upweight.errors import UserError
from upweight.losses.records import Loss
from upweight.settings.base import Settings
from upweight.sources.source import Source

DataKind = Literal[
    "demonstrations", "scores", "near_misses", "pairs", "unscored", "prompts", "judged", "rounds"
]
"""What `auto` finds: answers to imitate, scored ones, rated ones of which the bad are worded like
the good, compared ones, ones that a reward can score, prompts alone, the same with a judge, whose
calls are costly, or a wish for --rounds."""


@dataclass(frozen=True, eq=False)
class Method:
    """A way to train: where its groups come from, and the loss on them."""

    name: str
    source: Source
    loss: Callable[[Any, Any], Loss]
    """A pure function of a `Batch` and an instance of `settings`."""
    settings: type[Settings] = Settings
    """What the loss reads. Each field becomes a flag, a recipe key and a keyword."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """For any setting that is left unset. A function is called with the other settings."""
    auto: Mapping[DataKind, int] = field(default_factory=dict)
    """Its place among `auto`'s choices for each kind of data. The first that takes the user's
    flags is chosen."""
    aliases: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.source, Source):
            raise UserError(
                f"The source of {self.name} must be one such as Pairs(), not {self.source}."
            )
        if not (isinstance(self.settings, type) and issubclass(self.settings, Settings)):
            raise UserError(f"The settings of {self.name} must be a subclass of upweight.Settings.")

    def takes(self, rounds: object = None) -> set[str]:
        """Its settings, apart from those that every method takes."""
        return self.source.takes(bool(rounds)) | self.settings.model_fields.keys()

    def defaults_for(self, given: Mapping[str, Any]) -> dict[str, Any]:
        own = {key: it(given) if callable(it) else it for key, it in self.defaults.items()}
        return self.source.defaults(given) | own
