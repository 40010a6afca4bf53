"""The commands."""

import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, CycloptsError, Parameter

import upweight
from upweight.cli.flags import flags_from
from upweight.errors import UserError
from upweight.pipelines.layers import command_settings
from upweight.progress import console, show_messages
from upweight.settings.commands import (
    EvaluateSettings,
    ExportSettings,
    GenerateSettings,
    InspectSettings,
)
from upweight.settings.rewards import ScoreSettings
from upweight.settings.train import TrainSettings
from upweight.terminal import printable

app = App(
    name="upweight",
    help="Fine-tune language models on rewards, with evidence that they got better.",
    version=upweight.__version__,
    help_format="plaintext",
    result_action="return_value",
)

Data = Annotated[str, Parameter(help="A file, a folder of splits or a hub data set id.")]
Task = Annotated[str | None, Parameter(help="Take a published task's layout and rewards.")]
Recipe = Annotated[str | None, Parameter(help="Take a training recipe's layout and rewards.")]
Changes = Annotated[
    list[str] | None,
    Parameter(help="Change one stage of a recipe: STAGE.KEY=VALUE.", negative=()),
]


@app.command(sort_key=0)
def demo(
    *, out: Annotated[Path, Parameter(help="The folder to write.")] = Path("runs/demo")
) -> None:
    """Sample, score, train and judge a small real model, in a few minutes."""
    from upweight.pipelines.demo import demo

    demo(out)


@app.command(sort_key=1)
@flags_from(InspectSettings)
def inspect(
    data: Data,
    *,
    json: Annotated[bool, Parameter(help="Print JSON.", negative=())] = False,
    task: Task = None,
    recipe: Recipe = None,
    **flags: Any,
) -> None:
    """Show how data is read, and what there is to learn from it."""
    from upweight.cli.inspect_view import show
    from upweight.pipelines.inspect import inspect

    console.stderr = json
    given = {"data": data, "task": task, "recipe": recipe, **flags}
    found = inspect(command_settings(InspectSettings, given))
    if json:
        print(found.model_dump_json(indent=2, ensure_ascii=True))
    else:
        show(found)


@app.command(sort_key=2)
def prepare(
    task: Annotated[str, Parameter(help="The task's name, such as hh, imdb or squad.")],
    source: Annotated[str, Parameter(help="The data set's folder, file or hub id.")],
    *,
    out: Annotated[str, Parameter(help="The folder to write.")],
    limit: Annotated[int | None, Parameter(help="Keep at most this many rows a file.")] = None,
    seed: Annotated[int, Parameter(help="Fixes samples and missing splits.")] = 901,
    tokenizer: Annotated[str, Parameter(help="Measures token limits.")] = "openai-community/gpt2",
    encoding: Annotated[str | None, Parameter(help="The source's text encoding.")] = None,
) -> None:
    """Convert a public data set's own files to train, val and test."""
    from upweight.pipelines.prepare import prepare

    prepare(task, source, out, limit=limit, seed=seed, tokenizer=tokenizer, encoding=encoding)


@app.command(sort_key=3)
@flags_from(ScoreSettings)
def score(data: Data, *, task: Task = None, recipe: Recipe = None, **flags: Any) -> None:
    """Add rewards to a file of answers."""
    upweight.score(data, task=task, recipe=recipe, **flags)


@app.command(sort_key=4)
@flags_from(TrainSettings)
def train(
    recipe: Annotated[str | None, Parameter(help="A YAML file or a shipped recipe.")] = None,
    *,
    set: Changes = None,
    **flags: Any,
) -> None:
    """Train a model, and judge whether it got better."""
    changes = (change.partition("=") for change in set or [])
    upweight.train(recipe, set={path: value for path, _, value in changes}, **flags)


@app.command(sort_key=5)
@flags_from(GenerateSettings)
def generate(*, task: Task = None, recipe: Recipe = None, **flags: Any) -> None:
    """Write a model's answers to a file of prompts."""
    upweight.generate(task=task, recipe=recipe, **flags)


@app.command(sort_key=6)
@flags_from(EvaluateSettings)
def evaluate(*, task: Task = None, recipe: Recipe = None, **flags: Any) -> None:
    """Measure a model's answers, beside those of the model it started from."""
    upweight.evaluate(task=task, recipe=recipe, **flags)


@app.command(sort_key=7)
def compare(
    *runs: Annotated[str, Parameter(help="Folders of train or evaluate. The first is the base.")],
    out: Annotated[str | None, Parameter(help="A folder for a CSV file and a page.")] = None,
) -> None:
    """Put runs side by side, with paired intervals."""
    from upweight.cli.compare_view import show

    show(upweight.compare(runs, out))


@app.command(sort_key=8)
@flags_from(ExportSettings)
def export(
    run: Annotated[str, Parameter(help="A run folder or an adapter.")], **flags: Any
) -> None:
    """Copy a run's model, or merge its adapter into the base model."""
    settings = ExportSettings.parse({"run": run, **flags})
    from upweight.pipelines.export import export

    export(settings)


def _quiet_libraries() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not console.is_terminal:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # On import it complains of a missing inference kernel, which upweight never uses.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)


def main(arguments: Sequence[str] | None = None) -> None:
    """A user's mistake exits with status 2, and without a traceback."""
    _quiet_libraries()
    console.stderr = False
    show_messages()
    try:
        app(arguments, exit_on_error=False, print_error=False)
    except (UserError, CycloptsError) as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
