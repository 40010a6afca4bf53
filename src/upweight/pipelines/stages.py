"""Recipes of several stages, each a run of its own that may use the earlier ones."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from upweight.errors import UserError
from upweight.evaluation.labels import label, number
from upweight.files import require_unused
from upweight.pipelines.layers import train_settings, with_flags
from upweight.pipelines.train import checked_splits, train
from upweight.run import Run
from upweight.settings.base import flag
from upweight.settings.families import taken_by
from upweight.settings.recipes import overlay, substitute
from upweight.settings.train import TrainSettings
from upweight.training.run_folder import require_free

Values = Mapping[str, Any]

_DEFINING = ("method", "model", "data")
"""A stage keeps its own of these whatever the flags say, as it does any use of ${...}."""

log = logging.getLogger(__name__)


def train_stages(recipe: Values, flags: Values, changes: Values) -> Run:
    """Run each stage in OUT/NAME, skipping finished ones and resuming a begun one."""
    stages = plan_stages(recipe, flags, changes)
    _check(stages)
    runs = {}
    for position, (name, values) in enumerate(stages.items(), start=1):
        log.info("\nStage %d of %d: %s", position, len(stages), name)
        # Resolved only now, since an earlier stage's model brings settings of its own.
        runs[name] = run = train(_resuming(values))
    if all(run.finished for run in runs.values()):
        log.info("\n%s", "\n".join(f"{name}: {_headline(r.summary)}" for name, r in runs.items()))
    return run


def plan_stages(recipe: Values, flags: Values, changes: Values) -> dict[str, dict[str, Any]]:
    """Each stage's settings, by its name. `changes` are keyed STAGE.KEY."""
    shared = {key: value for key, value in recipe.items() if key != "stages"}
    whole = overlay(shared, flags)
    if not whole.get("out"):
        raise UserError("--out is required.")
    if not whole.get("data") and "${data}" in str(recipe):
        raise UserError("--data is required.")
    out = Path(whole["out"]).expanduser().absolute()
    places = {"data": str(whole.get("data"))}
    changed = _by_stage(changes, [stage["name"] for stage in recipe["stages"]])
    stages = {}
    for stage in recipe["stages"]:
        name = stage["name"]
        values = _stage_values(shared, stage, flags, changed[name])
        stages[name] = substitute(values, places) | {"out": str(out / name), "resume": False}
        places[name] = str(out / name)
    if unused := sorted(flags.keys() - {key for values in stages.values() for key in values}):
        raise UserError(f"No stage of this recipe takes {flag(unused[0])}. Leave it out.")
    return stages


def _stage_values(shared: Values, stage: Values, flags: Values, changes: Values) -> dict[str, Any]:
    """Lowest first: the shared keys, the stage's own, the flags, and the changes to this stage."""
    own = {key: value for key, value in stage.items() if key != "name"}
    kept = {key for key, value in own.items() if key in _DEFINING or "${" in str(value)}
    given = {key: value for key, value in flags.items() if key not in kept}
    method = {**shared, **own, **given, **changes}.get("method")
    written = overlay(taken_by(method, shared), own)
    return with_flags(written, overlay(taken_by(method, given), changes))


def _by_stage(changes: Values, names: Sequence[str]) -> dict[str, dict[str, Any]]:
    by_stage: dict[str, dict[str, Any]] = {name: {} for name in names}
    for path, value in changes.items():
        name, _, key = path.partition(".")
        if name not in names or not key:
            known = ", ".join(names)
            raise UserError(f"--set takes STAGE.KEY=VALUE, not {path!r}. The stages are: {known}.")
        by_stage[name][key.replace("-", "_")] = value
    return by_stage


def _resuming(values: Values) -> TrainSettings:
    """Not through `resume` in the values, which would fill gaps from the stage's config.yaml."""
    return train_settings(values).model_copy(update={"resume": True})


def _check(stages: Mapping[str, Values]) -> None:
    """Refuse now what would otherwise stop a late stage, after hours of the earlier ones."""
    runs = {name: Run.at(values["out"]) for name, values in stages.items()}
    out = next(iter(runs.values())).path.parent
    if not any(run.path.exists() for run in runs.values()):
        require_unused(out)
    planned = {name: _resuming(values) for name, values in stages.items()}
    for name, settings in planned.items():
        for earlier in _unfinished_inputs(name, stages, runs):
            if runs[name].begun:
                raise UserError(
                    f"{runs[name].path} was trained from an earlier {earlier} stage, which is "
                    "gone. Remove it too, or choose another --out."
                )
        require_free(runs[name], settings.resolved(), resume=True)
    for name, settings in list(planned.items())[1:]:
        if not (runs[name].begun or settings.dry_run or Path(settings.data).is_relative_to(out)):
            checked_splits(settings)
        if not (runs[name].begun or settings.dry_run or Path(settings.model).is_relative_to(out)):
            from upweight.models.source import Source  # imports torch

            Source.find(settings)


def _unfinished_inputs(
    name: str, stages: Mapping[str, Values], runs: Mapping[str, Run]
) -> list[str]:
    used = str({key: value for key, value in stages[name].items() if key != "out"})
    earlier = list(stages)[: list(stages).index(name)]
    return [other for other in earlier if not runs[other].finished and str(runs[other]) in used]


def _headline(summary: Values) -> str:
    before, after = summary["before"], summary["after"]
    changes = (
        f"{label(name)} {number(before.get(name), name)} to {number(after[name], name)}"
        for name in after
        if name.startswith("reward/") or name == "accuracy"
    )
    return "; ".join(changes) or summary["verdict"]
