"""The settings of the commands other than `train` and `score`."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from upweight.settings.base import Data, JsonLinesFile, Location, Settings, Several, is_url
from upweight.settings.data import DateSettings, ReadSettings
from upweight.settings.decoding import MetricSettings, SamplingSettings
from upweight.settings.episodes import EpisodeSettings
from upweight.settings.judges import may_hold_secret
from upweight.settings.model import ModelSettings
from upweight.settings.prompts import PromptSettings
from upweight.settings.rewards import RewardSettings
from upweight.settings.serving import GeneratorSettings

_INPUTS = (
    *("QCM", "CQM", "QM", "QC", "QCMG", "CQMG", "QCML"),
    *("QCME", "QCMLE", "QCLM", "QCEM", "QCLEM", "QCMA", "QCA"),
)
_OUTPUTS = ("A", "E", "LE", "LA", "EA", "LEA", "ELA", "AL", "AE", "ALE", "AEL")


class LoadSettings(PromptSettings, ModelSettings):
    """What `load_policy` takes."""


class AskSettings(LoadSettings):
    """For commands that ask a model for answers."""

    system_prompt: Annotated[str, Field(min_length=0)] | None = None
    """Opens each conversation, unless the data has system prompts. Default: the one that most
    training prompts had. '' for none."""


class ChatSettings(SamplingSettings, AskSettings):
    """What `chat` takes."""

    compare: bool = False
    """Show beside each answer that of the model that the run started from."""
    reference: Location | None = None
    """Compare with this model instead."""

    @field_validator("beams")
    @classmethod
    def _streams(cls, beams: int) -> int:
        if beams > 1:
            raise ValueError("beam search cannot stream. Use it in `upweight generate --prompt`.")
        return beams


class AnswerSettings(
    GeneratorSettings, EpisodeSettings, SamplingSettings, ReadSettings, AskSettings
):
    """What `generate` and `evaluate` share."""

    data: Data
    """The prompts: files, a folder of splits or a hub data set id."""
    split: Several[Literal["train", "val", "test"]] = []
    """The splits of a folder or hub data set to read. Default: test, or else val."""
    samples: PositiveInt = 1
    """Answers per prompt."""

    @property
    def sampling_temperature(self) -> float:
        return self.temperature_for(self.samples)

    @model_validator(mode="after")
    def _check(self) -> Self:
        rules = self.decoding_rules(self.sampling_temperature, self.samples, "--temperature")
        rules += self.episode_rules(self.beams)
        rules += self.generator_rules(
            self.beams, self.repetition_penalty, self.sampling_temperature
        )
        for is_broken, message in rules:
            if is_broken:
                raise ValueError(message)
        return self


class GenerateSettings(AnswerSettings):
    """What `generate` takes."""

    data: Data = ""
    """The prompts: files, a folder of splits or a hub data set id."""
    prompt: Annotated[str, Field(min_length=1)] | None = None
    """One prompt, in place of --data."""
    out: JsonLinesFile = ""
    """The JSONL file to write. Without it, the answers to --prompt are printed."""
    max_prompts: PositiveInt | None = None
    """Answer at most this many prompts, chosen at random."""

    @model_validator(mode="after")
    def _has_prompts(self) -> Self:
        if bool(self.data) == bool(self.prompt):
            raise ValueError("Give either --data or --prompt.")
        if self.data and not self.out:
            raise ValueError("--out is required with --data.")
        if self.prompt and self.split:
            raise ValueError("--split is for --data. Leave it out with --prompt.")
        return self


class EvaluateSettings(MetricSettings, RewardSettings, DateSettings, AnswerSettings):
    """What `evaluate` takes."""

    out: Location
    """The folder to write."""
    reference: Location | None = None
    """The model to compare with, or the URL of an OpenAI-compatible server. Default: a run's
    starting model. none: no comparison."""
    reference_model: str | None = None
    """The name of the model to ask that server for."""
    eval_prompts: PositiveInt | None = None
    """Use at most this many prompts, chosen at random."""

    @model_validator(mode="after")
    def _check_server(self) -> Self:
        if is_url(self.reference) != bool(self.reference_model):
            raise ValueError("A server needs both --reference URL and --reference-model NAME.")
        if self.reference_model:
            if may_hold_secret(str(self.reference)):
                raise ValueError(
                    "The --reference is saved and logged, so its URL may hold no password, key or "
                    "query. Put the key in the environment variable UPWEIGHT_REFERENCE_KEY."
                )
            if self.has_episodes or self.beams > 1:
                raise ValueError("A --reference on a server runs no episodes, and no beam search.")
        return self


class InspectSettings(RewardSettings, ReadSettings, LoadSettings):
    """What `inspect` takes."""

    data: Data
    """One or more files, a folder of splits or a hub data set id."""
    model: Location = ""
    """Also show the tokens that this model would be trained on, and which answers stand out."""


class ExportSettings(Settings):
    """What `export` takes."""

    run: Location
    """A run folder, or an adapter."""
    out: Location | None = None
    """The folder to write."""
    push_to_hub: Location | None = None
    """Upload the model to this repository of the Hugging Face Hub. A new one is private."""
    public: bool = False
    """Make a new repository public, or push to one that is."""
    merge: bool = False
    """Fold the adapter into the base model's weights."""
    ollama: bool = False
    """Merge, and write a Modelfile, so that `ollama create NAME -f OUT/Modelfile` takes it."""
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    """The precision of merged weights. Only float32 keeps a small update whole."""
    base_model: Location | None = None
    """The model under the adapter, in place of the one that the adapter names."""
    trust_remote_code: bool = False
    """Allow the model to run its own Python code."""

    @model_validator(mode="after")
    def _has_destination(self) -> Self:
        if not (self.out or self.push_to_hub):
            raise ValueError("--out is required, or --push-to-hub.")
        if self.ollama and not self.out:
            raise ValueError("--ollama needs --out, the folder for Ollama to read.")
        if self.public and not self.push_to_hub:
            raise ValueError("--public is for --push-to-hub. Give that, or leave it out.")
        return self


class ScienceQASettings(Settings):
    """The options of the ScienceQA tasks."""

    format: str | None = None
    """INPUT-OUTPUT, such as QCMG-A. Default: QCM-A, or QCM-E for scienceqa_rationale."""
    rationales: Several[Location] = []
    """For G: files that `generate` wrote, or published predictions_ans_*.json or their folder."""
    captions: Location | None = None
    """A file of captions. Default: captions.json, if there is one. none: no captions."""
    train_split: str = "train"
    """The split of pid_splits.json to train on, such as minitrain."""
    val_split: str = "val"
    """The split of pid_splits.json to validate on."""
    test_split: str = "test"
    """The split of pid_splits.json to test on."""
    resplit: bool = False
    """Pool those three and cut them anew, so that each has its share of the images."""
    literal_newlines: bool = True
    """Write a line break in a lecture or solution as a backslash and n, as published."""

    @field_validator("format")
    @classmethod
    def _known_format(cls, given: str | None) -> str | None:
        if given is None:
            return None
        inputs, _, outputs = given.upper().partition("-")
        if inputs not in _INPUTS or outputs not in _OUTPUTS:
            raise ValueError(
                f"{given!r} is not INPUT-OUTPUT. Inputs: {', '.join(_INPUTS)}. "
                f"Outputs: {', '.join(_OUTPUTS)}."
            )
        return given.upper()


class PrepareSettings(ScienceQASettings):
    """What `prepare` takes as flags."""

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


class SourceSettings(PrepareSettings):
    """With what `prepare` takes by position."""

    task: str
    data: Location
