"""From a recipe of stages and the flags to a flat list of what is to run, round by round."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from upweight.errors import UserError
from upweight.methods.config import config_class
from upweight.methods.registry import auto_choices, taken_by
from upweight.planning.merging import with_flags
from upweight.planning.recipes import STAGE_KEYS, substitute
from upweight.run import Run
from upweight.settings.base import Settings, as_list, flag, overlay
from upweight.settings.commands import EvaluateSettings, GenerateSettings, SourceSettings
from upweight.settings.judges import CorrectSettings
from upweight.settings.rewards import ScoreSettings

Values = Mapping[str, Any]

COMMANDS: dict[str, type[Settings]] = {
    "train": config_class(),
    "prepare": SourceSettings,
    "generate": GenerateSettings,
    "score": ScoreSettings,
    "correct": CorrectSettings,
    "evaluate": EvaluateSettings,
}
_WRITE_A_FILE = ("generate", "score", "correct")
_DEFINING = ("method", "model", "data")
"""A stage keeps its own of these whatever the flags say, as it does any use of ${...}."""
_ABOUT_TRAINING = {"samples", "temperature", "top_k", "top_p", "reference"}
"""Other commands mean something else by these, so they take only their stage's own."""


@dataclass(frozen=True)
class Stage:
    """One command of a recipe, with its settings layered."""

    name: str
    """With its round, if it repeats: ppo-2."""
    command: str
    out: Path
    values: Values

    @property
    def finished(self) -> bool:
        if self.command == "train":
            return Run(self.out).finished
        return self.out.is_file() or any(self.out.glob("*"))

    @property
    def begun(self) -> bool:
        return Run(self.out).begun if self.command == "train" else self.finished

    def uses(self, earlier: "Stage", *keys: str) -> bool:
        """Whether one of these settings, or else any, names the other's output or a part of it."""
        return any(_names(self.values.get(key), str(earlier.out)) for key in keys or self.values)


def plan_stages(recipe: Values, flags: Values, changes: Values) -> list[Stage]:
    """`changes` are keyed STAGE.KEY, or KEY for the recipe's top level."""
    changed = _by_stage(changes, [stage["name"] for stage in recipe["stages"]])
    shared = overlay({key: value for key, value in recipe.items() if key != "stages"}, changed[""])
    # At the top, rounds are those of the stages. A stage's own are those of its method.
    rounds = _rounds(overlay(shared, flags).get("rounds", 1), recipe["stages"])
    shared, flags = ({k: v for k, v in each.items() if k != "rounds"} for each in (shared, flags))
    whole = overlay(shared, flags)
    if not whole.get("out"):
        raise UserError("--out is required.")
    if not whole.get("data") and "${data}" in str(recipe):
        raise UserError("--data is required.")
    root = Path(whole["out"]).expanduser().absolute()
    shared.setdefault("cache_dir", str(root / "cache"))  # so that stages share generated answers
    commands = {_command(stage) for stage in recipe["stages"]}
    others = {key for command in commands for key in COMMANDS[command].model_fields}

    data = [str(name) for name in as_list(whole.get("data"))]
    places: dict[str, Any] = {"data": data if len(data) > 1 else data[0]}
    if flags.get("data"):  # The command line gives a list, and `prepare` takes one source.
        flags = {**flags, **places}
    stages = []
    for name, written in _unrolled(recipe["stages"], rounds):
        command = _command(written)
        own = {key: value for key, value in written.items() if key not in STAGE_KEYS}
        common, given = (_meant_for(command, layer, others) for layer in (shared, flags))
        values = _layered(command, common, own, given, changed[written["name"]])
        out = root / (f"{name}.jsonl" if command in _WRITE_A_FILE else name)
        stages.append(Stage(name, command, out, substitute(values, places) | {"out": str(out)}))
        places[written["name"]] = str(out)
    taken = {"dry_run", "resume"}.union(*(stage.values for stage in stages))
    if unused := sorted((flags.keys() | changed[""].keys() - {"rounds"}) - taken):
        raise UserError(f"No stage of this recipe takes {flag(unused[0])}. Leave it out.")
    return stages


def _rounds(given: Any, stages: Sequence[Values]) -> int:
    if not str(given).isdecimal() or int(given) < 1:
        raise UserError(f"`rounds` takes a whole number from 1, not {given!r}.")
    if int(given) > 1 and not any(stage.get("repeat") for stage in stages):
        raise UserError("`rounds` repeats the stages that say `repeat: true`, but none does.")
    return int(given)


def _unrolled(stages: Sequence[Values], rounds: int) -> Iterator[tuple[str, Values]]:
    """Neighbours that repeat take turns: a-1, b-1, a-2, b-2."""
    names = {stage["name"] for stage in stages}
    for repeats, neighbours in groupby(stages, lambda stage: bool(stage.get("repeat"))):
        block = list(neighbours)
        for suffix in [f"-{number}" for number in range(1, rounds + 1)] if repeats else [""]:
            for stage in block:
                if (name := stage["name"] + suffix) in names and suffix:
                    raise UserError(f"The stage {name} is named like a round. Rename it.")
                yield name, stage


def _command(stage: Values) -> str:
    command = str(stage.get("command", "train"))
    if command not in COMMANDS:
        known = ", ".join(COMMANDS)
        raise UserError(f"The stage {stage['name']} has the `command` {command!r}. Use: {known}.")
    return command


def _meant_for(command: str, common: Values, others: set[str]) -> dict[str, Any]:
    """Training gets even the keys that no command knows, so that it can refuse them."""
    known = COMMANDS[command].model_fields.keys()
    if command == "train":
        return {key: value for key, value in common.items() if key in known or key not in others}
    wanted = known - _ABOUT_TRAINING
    wanted |= {"task"} if "model" in known else set()
    wanted -= {"tokenizer"} if command == "prepare" else set()
    return {key: value for key, value in common.items() if key in wanted}


def _layered(
    command: str, shared: Values, own: Values, flags: Values, changes: Values
) -> dict[str, Any]:
    """Lowest first: the shared keys, the stage's own, the flags, and the changes to this stage."""
    kept = {key for key, value in own.items() if key in _DEFINING or "${" in str(value)}
    given = {key: value for key, value in flags.items() if key not in kept}
    values = {**shared, **own, **given, **changes}
    if command != "train":
        return values
    method = values.get("method") or "auto"
    # auto's first choices for logs. Settings of its later ones are taken to be for other stages.
    usual = auto_choices("scores")[:2] if method == "auto" else [method]

    def taken(layer: Values) -> dict[str, Any]:
        rounds = values.get("rounds")
        return {k: v for one in usual for k, v in taken_by(one, layer, rounds).items()}

    written = overlay(taken(shared), own)
    return with_flags(written, overlay(taken(given), changes))


def _by_stage(changes: Values, names: Sequence[str]) -> dict[str, dict[str, Any]]:
    """The top level's changes are under the empty name."""
    by_stage: dict[str, dict[str, Any]] = {name: {} for name in ("", *names)}
    for path, value in changes.items():
        name, _, key = path.rpartition(".")
        if name not in by_stage or not key or path in names:
            known = ", ".join(names)
            raise UserError(f"--set takes STAGE.KEY=VALUE, not {path!r}. The stages are: {known}.")
        by_stage[name][key.replace("-", "_")] = value
    return by_stage


def _names(value: Any, path: str) -> bool:
    """Whole components only: OUT/ppo-1 is not in OUT/ppo-10."""
    if isinstance(value, Mapping | list):
        items = value.values() if isinstance(value, Mapping) else value
        return any(_names(item, path) for item in items)
    return any(rest[:1] in ("", "/", "\\", ",", ":") for rest in str(value).split(path)[1:])
