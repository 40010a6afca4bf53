"""What each command takes, and which function it calls."""

from inspect import unwrap
from typing import Annotated, Any, Literal

from cyclopts import Parameter

import upweight
from upweight.cli.flags import Command, flags_from, method_notes
from upweight.data.reading.locations import looks_like_data
from upweight.methods.config import config_class
from upweight.methods.registry import find_method
from upweight.planning.merging import command_settings
from upweight.runtime.files import expanded
from upweight.runtime.progress import console
from upweight.runtime.terminal import printable
from upweight.settings.commands import (
    ChatSettings,
    EvaluateSettings,
    ExportSettings,
    GenerateSettings,
    InspectSettings,
    PrepareSettings,
)
from upweight.settings.judges import CompareSettings, CorrectSettings, WorkerSettings
from upweight.settings.rewards import ScoreSettings
from upweight.settings.serving import ServeSettings


def _text(metavar: str, help: str) -> Parameter:
    return Parameter(metavar=metavar, help=help, negative=())


Data = Annotated[list[str], _text("DATA", "Files, a folder of splits or a hub data set id.")]
Task = Annotated[str | None, _text("NAME", "Take a published task's layout and rewards.")]
Recipe = Annotated[str | None, _text("RECIPE", "Take a training recipe's layout and rewards.")]
Folder = Annotated[str, _text("DIR", "The folder to write.")]
Demo = Annotated[
    Literal["tickets", "sentiment"],
    _text("NAME", "A chat model learns to write JSON tickets, or distilgpt2 to sound positive."),
]


def demo(name: Demo = "tickets", *, out: Folder = "runs/demo") -> None:
    from upweight.commands.demos import sentiment, tickets

    {"tickets": tickets, "sentiment": sentiment}[name].demo(expanded(out))


@flags_from(InspectSettings)
def inspect(
    data: Data,
    *,
    json: Annotated[bool, Parameter(help="Print JSON.", negative=())] = False,
    task: Task = None,
    recipe: Recipe = None,
    **flags: Any,
) -> None:
    from upweight.cli.inspect_view import show
    from upweight.commands.inspect import inspect

    console.stderr = json
    given = {"data": data, "task": task, "recipe": recipe, **flags}
    found = inspect(command_settings(InspectSettings, given))
    if json:
        print(found.model_dump_json(indent=2, ensure_ascii=True))
    else:
        show(found)


@flags_from(PrepareSettings)
def prepare(
    task: Annotated[str, _text("NAME", "The task's name, such as hh, imdb or squad.")],
    source: Annotated[str, _text("DATA", "The data set's folder, file or hub id.")],
    **flags: Any,
) -> None:
    from upweight.commands.prepare import prepare

    prepare(task, source, flags.pop("out", None), **flags)


@flags_from(ScoreSettings)
def score(data: Data, *, task: Task = None, recipe: Recipe = None, **flags: Any) -> None:
    upweight.score(data, task=task, recipe=recipe, **flags)


@flags_from(config_class(), method_notes())
def train(
    recipe: Annotated[str | None, _text("RECIPE", "A YAML file or a shipped recipe.")] = None,
    *,
    set: Annotated[list[str] | None, _text("STAGE.KEY=VALUE", "Change one stage.")] = None,
    **flags: Any,
) -> None:
    for names in (flags.get(key, []) for key in ("data", "val", "test", "keep")):
        if not recipe and len(names) > 1 and not looks_like_data(names[-1]):
            recipe = names.pop()  # as in `train --data logs.csv recipe.yaml`
    changes = (change.partition("=") for change in set or [])
    upweight.train(recipe, set={path: value for path, _, value in changes}, **flags)


def train_with_flags_of(method: str) -> Command:
    return flags_from(config_class(find_method(method)), method_notes())(unwrap(train))


def report(run: Annotated[str, _text("RUN", "A folder of train or evaluate.")]) -> None:
    from upweight.commands.report import report

    report(upweight.Run.at(run))


@flags_from(GenerateSettings)
def generate(*, task: Task = None, recipe: Recipe = None, **flags: Any) -> None:
    console.stderr = "out" not in flags
    answers = upweight.generate(task=task, recipe=recipe, **flags)
    if isinstance(answers, list):
        print("\n\n".join(printable(text.strip()) for text in answers))


@flags_from(ChatSettings)
def chat(
    model: Annotated[str, _text("MODEL", "A run folder, a model folder, an adapter or a hub id.")],
    **flags: Any,
) -> None:
    console.stderr = True
    settings = command_settings(ChatSettings, {"model": model, **flags})
    from upweight.cli.chat_view import converse
    from upweight.commands.chat import open_chat

    converse(open_chat(settings))


@flags_from(EvaluateSettings)
def evaluate(*, task: Task = None, recipe: Recipe = None, **flags: Any) -> None:
    upweight.evaluate(task=task, recipe=recipe, **flags)


@flags_from(CompareSettings)
def compare(
    *runs: Annotated[str, _text("RUN", "Folders of train or evaluate. The first is the base.")],
    out: Annotated[str | None, _text("DIR", "A folder for a CSV file and a page.")] = None,
    **flags: Any,
) -> None:
    from upweight.cli.compare_view import show

    show(upweight.compare(runs, out, **flags))


@flags_from(WorkerSettings)
def judge(folder: Annotated[str, _text("DIR", "The hand-off folder.")], **flags: Any) -> None:
    settings = WorkerSettings.parse({"folder": folder, **flags})
    from upweight.commands.judge import judge

    judge(settings)


@flags_from(CorrectSettings)
def correct(data: Data, **flags: Any) -> None:
    upweight.correct(data, **flags)


@flags_from(ExportSettings)
def export(run: Annotated[str, _text("RUN", "A run folder or an adapter.")], **flags: Any) -> None:
    settings = ExportSettings.parse({"run": run, **flags})
    from upweight.commands.export import export

    export(settings)


@flags_from(ServeSettings)
def serve(
    *vllm_flags: Annotated[str, _text("-- FLAG", "After --, further flags for vLLM itself.")],
    **flags: Any,
) -> None:
    from upweight.commands.serve import serve

    if vllm_flags and "model" not in flags and not vllm_flags[0].startswith("-"):
        flags["model"], vllm_flags = vllm_flags[0], vllm_flags[1:]  # as in `vllm serve MODEL`
    serve(ServeSettings.parse(flags), vllm_flags)
