"""How answers are generated and measured."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from upweight.settings.base import Rules, Settings, Several

TextMetric = Literal["bleu", "rouge", "meteor", "sentence_bleu", "num_fail"]


class DecodingSettings(Settings):
    """How answers are generated."""

    top_k: PositiveInt | None = None
    """Sample among this many of the likeliest tokens."""
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    """Sample among the likeliest tokens that hold this much probability."""
    beams: PositiveInt = 1
    """More than one uses beam search. Never applies to training rollouts."""
    repetition_penalty: PositiveFloat = 1.0
    """Above 1, discourages tokens seen before. Never applies to training rollouts."""
    stop: Several[Annotated[str, Field(min_length=1)]] = []
    """Strings that end an answer. They are cut from its text."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Fixes every random choice."""

    def decoding_rules(self, temperature: float, samples: int, name: str) -> Rules:
        """Combinations that cannot work. `name` is the temperature's flag."""
        return [
            (
                self.beams > 1 and (temperature > 0 or samples > 1),
                f"Beam search gives one answer, without sampling. Use --beams 1, or no {name}.",
            ),
            (samples > 1 and temperature == 0, f"Greedy answers are all alike. Set {name}."),
        ]


class SamplingSettings(DecodingSettings):
    """Outside training, where answers are greedy unless sampling is asked for."""

    temperature: NonNegativeFloat | None = None
    """0 is greedy. Default: 0, or 1 with --top-k, --top-p or several samples."""

    def temperature_for(self, samples: int) -> float:
        if self.temperature is not None:
            return self.temperature
        return float(self.beams == 1 and bool(samples > 1 or self.top_k or self.top_p))


class MetricSettings(Settings):
    """What is measured on answers beside their rewards."""

    metrics: Several[TextMetric] = []
    """Overlap with the data's own answers, or the count of unreadable choices, to report too."""
    breakdown: Several[str] = []
    """Columns by whose values to break the metrics down, such as a subject."""
    knowledge_column: str | None = None
    """A column of source text, against which to report coverage and density."""
