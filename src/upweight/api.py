"""The public functions. Keywords are the commands' flags, with underscores.

Each imports its pipeline when called, so that `import upweight` does not wait for torch.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from upweight.data.reading.in_memory import holds_rows, save_rows
from upweight.data.records import Example
from upweight.data.tokenizing.sequences import TokenSequence
from upweight.errors import UserError
from upweight.planning.merging import command_settings, with_flags
from upweight.planning.recipes import load_recipe
from upweight.run import Run
from upweight.runtime.files import Place
from upweight.runtime.progress import show_messages
from upweight.runtime.saved_inputs import Saver, as_files
from upweight.settings.commands import EvaluateSettings, GenerateSettings, LoadSettings
from upweight.settings.data import ReadSettings
from upweight.settings.judges import CompareSettings, CorrectSettings
from upweight.settings.rewards import ScoreSettings
from upweight.trainer_state import Callback

if TYPE_CHECKING:
    from torch.nn import Module

    from upweight.evaluation.comparison import Comparison
    from upweight.models.policy import Policy

Data = Place | Iterable[Any]
"""A path or hub id, several paths, a list of dicts, a Dataset, a DataFrame, or a dict of splits."""


def train(
    recipe: Place | None = None,
    *,
    set: Mapping[str, Any] | None = None,
    callbacks: Sequence[Callback] = (),
    **settings: Any,
) -> Run:
    """Train a model, and return its run folder (of several stages, the last one's).

    `recipe` is a YAML file or a shipped recipe's name, which `settings` override. `set` changes
    single stages, as in `{"ppo.lr": 1e-5}`. Each of `callbacks` gets every row of metrics, and
    ends the run by returning True.
    """
    show_messages()
    if callable(callbacks) or not all(map(callable, callbacks)):
        raise UserError("callbacks takes a list of functions, each of a row of metrics.")
    written = load_recipe(recipe) if recipe else {}
    if set and "stages" not in written:
        raise UserError("--set is for recipes with stages. Give the setting as a flag of its own.")
    with _by_name(settings, written) as named:
        if "stages" in written:
            from upweight.commands.stages.runner import train_stages

            return train_stages(written, named, set or {}, callbacks)
        from upweight.commands.train import train
        from upweight.planning.request import Request

        return train(Request.of(with_flags(written, named)), callbacks)


def score(data: Data, **settings: Any) -> Path:
    """Write `data` to `out` with each answer's `reward`, and return that file."""
    show_messages()
    from upweight.commands.score import score

    with _by_name({"data": data, **settings}) as named:
        return score(command_settings(ScoreSettings, named))


@overload
def generate(*, out: Place, **settings: Any) -> Path: ...
@overload
def generate(*, prompt: str, out: None = None, **settings: Any) -> list[str]: ...
def generate(**settings: Any) -> Path | list[str]:
    """Write the answers of `model` to the prompts in `data` to `out`, and return that file.

    Given one `prompt` and no `out`, return the text of each answer.
    """
    show_messages()
    from upweight.commands.generate import generate, generate_texts

    with _by_name(settings) as named:
        parsed = command_settings(GenerateSettings, named)
        return generate(parsed) if parsed.out else generate_texts(parsed)


def evaluate(**settings: Any) -> Run:
    """Measure `model` on `data`, and return the folder `out` with its summary and report."""
    show_messages()
    from upweight.commands.evaluate import evaluate

    with _by_name(settings) as named:
        return evaluate(command_settings(EvaluateSettings, named))


def correct(data: Data, **settings: Any) -> Path:
    """Write the answers in `data` to `out` as `teacher` corrects them, and return that file."""
    show_messages()
    from upweight.commands.correct import correct

    with _by_name({"data": data, **settings}) as named:
        return correct(CorrectSettings.parse(named))


def compare(runs: Sequence[Place], out: Place | None = None, **settings: Any) -> "Comparison":
    """Pair each run with the first. With `out`, also write a CSV file and a page there.

    With a `judge`, each later run has a `win_rate` against the first, and a single run
    against its starting model.
    """
    show_messages()
    parsed = CompareSettings.parse(settings)
    from upweight.commands.compare import compare

    return compare(runs, out, parsed)


def read(data: Data, *, split: str = "train", **settings: Any) -> list[Example]:
    """The examples in `data`: one for each prompt."""
    from upweight.data.reading.dataset import read_dataset

    with _by_name({"data": data}) as named:
        return read_dataset(named["data"], ReadSettings.parse(settings), split, asks=True).examples


def tokenize(data: Data, **settings: Any) -> list[TokenSequence]:
    """The sequences that `train` would make of `data` with the same `model` and settings.

    They are in the order of `read`'s examples and their answers. No weights are loaded.
    """
    show_messages()
    from upweight.commands.tokenize import trained_sequences

    with _by_name({"data": data, **settings}) as named:
        return trained_sequences({"out": "unused", **named})


def load_policy(model: "Place | Module", **settings: Any) -> "Policy":
    """A frozen model with `logprobs(groups)`, its `tokenizer` and its transformers `model`."""
    show_messages()
    from upweight.models.build import build_policy
    from upweight.models.storage.source import ModelSource
    from upweight.planning.prompts import filling_context

    with _by_name({"model": model, **settings}) as named:
        parsed = command_settings(LoadSettings, named)
        source = ModelSource.find(parsed)
        prompts = parsed if parsed.max_prompt_tokens else filling_context(parsed, source)
        return build_policy(source, parsed, prompts)


def _by_name(
    settings: dict[str, Any], recipe: Mapping[str, Any] | None = None
) -> AbstractContextManager[dict[str, Any]]:
    """Gives rows, loaded models and tokenizers a name. Only `train` has a `recipe`."""
    given = (key for key in ("model", "reference", "tokenizer") if settings.get(key) is not None)
    loaded = [key for key in given if not isinstance(settings[key], str | PathLike)]
    rows = [key for key in ("data", "val", "test", "keep") if holds_rows(settings.get(key))]
    savers: dict[str, Saver] = dict.fromkeys(rows, save_rows)
    if loaded:
        from upweight.models.storage.in_memory import save_loaded  # imports torch

        savers |= dict.fromkeys(loaded, save_loaded)
    if not savers:
        return nullcontext(settings)
    values = {**(recipe or {}), **settings}
    keep = recipe is not None and not values.get("dry_run")
    return as_files(settings, savers, values.get("out"), keep)
