"""The stages of a recipe that do not train. Each one's output appears only when it is complete."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from upweight.commands.correct import correct
from upweight.commands.evaluate import evaluate
from upweight.commands.generate import generate
from upweight.commands.prepare import check_options, prepare_from
from upweight.commands.score import score
from upweight.commands.stages.inputs import data_identity
from upweight.commands.stages.plan import COMMANDS, Stage
from upweight.evaluation.measures import require_metrics
from upweight.models.storage.signature import folder_signature
from upweight.planning.changes import require_same_data, require_same_models, require_same_settings
from upweight.planning.merging import command_settings
from upweight.planning.run_identity import reward_signatures
from upweight.rewards.catalog import check_rewards
from upweight.runtime.files import json_line, remove_partial, require_unused, write_text
from upweight.runtime.locks import LOCK, locked
from upweight.runtime.processes import entered_by_first, first_only, on_first
from upweight.runtime.versions import read_versioned
from upweight.settings.base import Settings, anchored
from upweight.settings.commands import EvaluateSettings, SourceSettings
from upweight.settings.prompts import FITTED_KEYS
from upweight.settings.rewards import RewardSettings

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_FUNCTIONS: Mapping[str, Any] = {
    "prepare": first_only(prepare_from),
    "generate": generate,
    "score": score,
    "correct": first_only(correct),
    "evaluate": evaluate,
}


def run_command(stage: Stage) -> None:
    if on_first(lambda: stage.finished):
        log.info("%s is already finished.", stage.out)
        return
    settings = _settings(stage)
    command = _FUNCTIONS[stage.command]
    with entered_by_first(_claimed(stage, settings)):
        command(settings)


@contextmanager
def _claimed(stage: Stage, settings: Settings) -> Iterator[None]:
    record = {"format_version": FORMAT_VERSION, "settings": _identity(settings)}
    record |= {"data": data_identity(settings), "models": _models(settings)}
    root = stage.out.parent
    with locked(root / LOCK, f"Another run is writing {root}. Choose another --out."):
        remove_partial(root)
        write_text(_record_path(stage), json_line(record, indent=2))
        yield


def dry_run_command(stage: Stage, inputs_exist: bool) -> None:
    """For --dry-run: print the settings, having read a data set's own files."""
    settings = _settings(stage)
    if isinstance(settings, SourceSettings) and inputs_exist:
        prepare_from(settings, dry_run=True)
    shown = {"command": stage.command, **settings.model_dump(mode="json")}
    log.info("\n%s", yaml.safe_dump(shown, sort_keys=False).rstrip())


def check_command(stage: Stage) -> None:
    """Refuse wrong settings, and an output that was made with other ones or from other data."""
    settings = _settings(stage)
    if isinstance(settings, SourceSettings):
        check_options(settings)
    if isinstance(settings, RewardSettings):
        check_rewards(settings.reward)
    if isinstance(settings, EvaluateSettings):
        require_metrics(settings.metrics)
    record = stored_record(stage)
    if record is None or not stage.finished:
        require_unused(stage.out)
        return
    was, now = record["settings"], _identity(settings)
    # What is left to be fitted has not changed, and neither has data that was removed for room.
    now = {key: value for key, value in now.items() if value is not None or key not in FITTED_KEYS}
    if was.get("data") == str(Path(str(now["data"])).expanduser().absolute()):
        del now["data"]
    require_same_settings(stage.out, was, now)
    require_same_models(stage.out, record.get("models", {}), _models(settings))
    if record.get("data") and (data := data_identity(settings)):
        require_same_data(stage.out, {"data": record["data"]}, {"data": data})


def _record_path(stage: Stage) -> Path:
    return stage.out.with_name(f"{stage.name}.settings.json")


def _settings(stage: Stage) -> Settings:
    if stage.command == "prepare":  # Its task is what it converts, not a layer of defaults.
        return SourceSettings.parse({k: v for k, v in stage.values.items() if v is not None})
    return command_settings(COMMANDS[stage.command], stage.values)


def _identity(settings: Settings) -> dict[str, Any]:
    values = settings.model_dump(mode="json")
    return values | {key: anchored(values[key]) for key in ("data", "model") if key in values}


def _models(settings: Settings) -> dict[str, str]:
    names = {key: getattr(settings, key, None) for key in ("model", "reference")}
    found = {key: folder_signature(name) for key, name in names.items() if name}
    found |= reward_signatures(getattr(settings, "reward", ()))
    return {key: signature for key, signature in found.items() if signature}


def stored_record(stage: Stage) -> dict[str, Any] | None:
    """What the stage began with. Another program's file in its place is an error."""
    if not (path := _record_path(stage)).exists():
        return None
    remedy = "Restore it, remove it with its stage, or choose another --out."
    return read_versioned(path, FORMAT_VERSION, remedy, settings=dict)
