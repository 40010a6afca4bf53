"""Recipes of several stages, each a run of its own that may use the earlier ones."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from upweight.errors import UserError
from upweight.evaluation.labels import label, number
from upweight.pipelines.layers import train_settings
from upweight.pipelines.train import check_settings, train
from upweight.run import Run
from upweight.settings.families import refused_keys
from upweight.settings.recipes import overlay, substitute

log = logging.getLogger(__name__)


def train_stages(recipe: Mapping[str, Any]) -> Run:
    """Run each stage in OUT/NAME, skipping finished ones and resuming a begun one."""
    stages = plan_stages(recipe)
    for values in stages.values():
        check_settings(train_settings(values))
    runs = {}
    for position, (name, values) in enumerate(stages.items(), start=1):
        log.info("\nStage %d of %d: %s", position, len(stages), name)
        # Resolved only now, since an earlier stage's model brings settings of its own.
        runs[name] = run = train(train_settings(values).model_copy(update={"resume": True}))
    if not recipe.get("dry_run"):
        log.info("")
        for name, finished in runs.items():
            log.info("%s: %s", name, _headline(finished.summary))
    return run


def plan_stages(recipe: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Each stage's settings, by its name."""
    shared = {key: value for key, value in recipe.items() if key not in ("stages", "resume")}
    if not shared.get("out"):
        raise UserError("--out is required.")
    out = Path(shared["out"]).expanduser().absolute()
    places = {"data": str(shared["data"])} if shared.get("data") else {}
    stages = {}
    for stage in recipe["stages"]:
        own = {key: value for key, value in stage.items() if key != "name"}
        refused = refused_keys(own.get("method", shared.get("method", "")))
        taken = {key: value for key, value in shared.items() if key not in refused}
        if not places.get("data") and "${data}" in str(own):
            raise UserError("--data is required.")
        name = stage["name"]
        stages[name] = substitute(overlay(taken, own), places) | {"out": str(out / name)}
        places[name] = str(out / name)
    return stages


def _headline(summary: Mapping[str, Any]) -> str:
    before, after = summary["before"], summary["after"]
    names: Sequence[str] = [n for n in after if n.startswith("reward/") or n == "accuracy"]
    return (
        "; ".join(
            f"{label(name)} {number(before.get(name), name)} to {number(after[name], name)}"
            for name in names
        )
        or summary["verdict"]
    )
