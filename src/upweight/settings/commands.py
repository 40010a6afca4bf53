"""The settings of the commands other than `train` and `score`."""

from typing import Literal, Self

from pydantic import NonNegativeFloat, PositiveInt, model_validator

from upweight.settings.base import JsonLinesFile, Location, Settings
from upweight.settings.data import ReadSettings
from upweight.settings.decoding import DecodingSettings, MetricSettings
from upweight.settings.model import ModelSettings
from upweight.settings.prompts import PromptSettings
from upweight.settings.rewards import RewardSettings


class LoadSettings(PromptSettings, ModelSettings):
    pass


class GenerateSettings(DecodingSettings, ReadSettings, LoadSettings):
    data: Location
    """The prompts: a file, or a folder or hub data set, whose test split is taken."""
    out: JsonLinesFile
    """The JSONL file to write."""
    samples: PositiveInt = 1
    """Answers per prompt."""
    temperature: NonNegativeFloat | None = None
    """0 is greedy. Default: 0, or 1 with --samples, --top-k or --top-p."""

    @property
    def sampling_temperature(self) -> float:
        if self.temperature is not None:
            return self.temperature
        return float(self.beams == 1 and bool(self.samples > 1 or self.top_k or self.top_p))

    @model_validator(mode="after")
    def _check(self) -> Self:
        rules = self.decoding_rules(self.sampling_temperature, self.samples, "--temperature")
        for is_broken, message in rules:
            if is_broken:
                raise ValueError(message)
        return self


class EvaluateSettings(MetricSettings, RewardSettings, GenerateSettings):
    out: Location
    """The folder to write."""
    reference: Location | None = None
    """The model to compare with. Default: a run's starting model. none: no comparison."""
    eval_prompts: PositiveInt | None = None
    """Use at most this many prompts, chosen at random."""


class InspectSettings(RewardSettings, ReadSettings, LoadSettings):
    data: Location
    """A file, a folder of splits or a hub data set id."""
    model: Location = ""
    """Also estimate advantages, with this model as the reference."""


class ExportSettings(Settings):
    run: Location
    """A run folder, or an adapter."""
    out: Location
    """The folder to write."""
    merge: bool = False
    """Fold the adapter into the base model's weights."""
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    """The precision of merged weights. Only float32 keeps a small update whole."""
    base_model: Location | None = None
    """The model under the adapter, in place of the one that the adapter names."""
    trust_remote_code: bool = False
    """Allow the model to run its own Python code."""


class PrepareSettings(Settings):
    out: Location
    """The folder to write."""
    limit: PositiveInt | None = None
    """Keep at most this many rows in each file, chosen at random by prompt."""
    seed: int = 901
    """Fixes every sample, and the splits that the source lacks."""
    tokenizer: Location = "openai-community/gpt2"
    """Measures the token limits of the Reddit and knowledge tasks."""
    encoding: str | None = None
    """The source's text encoding, where it is not UTF-8, UTF-16 or Windows-1252."""
