"""The settings and the splits of a run that exists, and the prompts that it trained on."""

import logging
from pathlib import Path
from typing import Any

from upweight.data.reading.locations import is_local
from upweight.data.splits import Splits
from upweight.errors import UserError
from upweight.evaluation.trained_prompts import ids_of, stored_ids
from upweight.methods.registry import refused_keys
from upweight.planning import migration
from upweight.planning.plan import StoredPlan, load_plan
from upweight.planning.recipes import load_recipe
from upweight.planning.splits import Sources, read_sources
from upweight.run import Run
from upweight.runtime.files import Place
from upweight.settings.base import as_list
from upweight.settings.stored import has_stored_settings, model_folder
from upweight.settings.train import TrainSettings

_SPLITS = ("train", "val", "test")

log = logging.getLogger(__name__)


def has_settings(run: Run) -> bool:
    return run.config.is_file() or load_plan(run) is not None


def stored_settings_of(run: Run) -> dict[str, Any]:
    plan = load_plan(run)
    return plan.settings if plan else migration.with_trained_layers(load_recipe(run.config), run)


def run_settings(model: Place) -> dict[str, Any] | None:
    """Those of the finished run that `model` names, if it names one."""
    run = Run.at(model)
    return load_recipe(run.config) if run.has_results and run.config.is_file() else None


def planned_splits(plan: StoredPlan, sources: Sources) -> Splits:
    train, val, test = (plan.splits[name].drawn_from(sources.by_key) for name in _SPLITS)
    return Splits(train, val, test, sources.data.reward_kind)


def run_splits(run: Run) -> Splits | None:
    """The data of a finished run, if its files are still there."""
    began = run_settings(run.path)
    given = (as_list(began.get(key) or []) for key in ("data", "val", "test")) if began else ()
    # The run may have been downloaded, so nothing that it names is fetched.
    if not began or not all(name == "none" or is_local(name) for some in given for name in some):
        return None
    # Without the method, which may be a user's own code.
    keys = (
        TrainSettings.model_fields.keys() - refused_keys(None) - {"rounds", "keep", "keep_weight"}
    )
    try:
        settings = TrainSettings.parse({key: began[key] for key in keys & began.keys()})
        plan = load_plan(run)
        has_test = "test" in plan.sources if plan else bool(migration.split_sizes(run).get("test"))
        sources = read_sources(settings, has_test)
    except UserError as error:
        log.info("The data of %s is not compared with this: %s", run, error)
        return None
    if plan:
        needed = {split.source for split in plan.splits.values()}
        return planned_splits(plan, sources) if needed <= sources.by_key.keys() else None
    return migration.likely_splits(run, sources, settings, trained_before(settings.model))[0]


def trained_before(model: str) -> set[bytes]:
    """The ids of the prompts that a model was trained on, in its run and in those before it."""
    folder = Path(model_folder(model))
    if (stored := stored_ids(folder)) is not None:
        return stored
    run = Run(folder.parent.parent if folder.parent.name == "checkpoints" else folder.parent)
    if not (began := run_settings(run.path) if has_stored_settings(folder) else None):
        return set()
    splits = run_splits(run)
    return ids_of(splits.train if splits else ()) | trained_before(began["model"])
