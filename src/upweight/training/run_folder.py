"""The folder that a run writes, and the right to write it."""

import json
import logging
import re
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from safetensors import SafetensorError, safe_open

from upweight.errors import UserError
from upweight.planning.recipes import load_recipe
from upweight.planning.run_identity import SplitIdentity, require_same_data
from upweight.run import CONTINUING, Run
from upweight.runtime.files import atomic, expanded, remove_partial, write_text, writing
from upweight.runtime.locks import LOCK, locked, require_unclaimed
from upweight.runtime.processes import entered_by_first, first_only
from upweight.runtime.terminal import printable
from upweight.settings.base import as_list, flag
from upweight.settings.judges import JudgeSettings
from upweight.settings.prompts import TemplateSettings
from upweight.settings.serving import GeneratorSettings
from upweight.settings.stored import has_stored_settings

PROGRESS_PAGE = "progress.html"
"""The page of a run that is being made longer, whose finished report stays meanwhile."""

# These may differ when a run resumes, since none changes what it computes.
_FREE = {
    *("out", "cache_dir", "device", "micro_batch_tokens", "activation_checkpointing"),
    *("parallel", "save_every", "keep_models", "trackers", "max_reward_failures"),
    *("reward_timeout", "tool_timeout", "tool_threads", "keep_rollouts"),
    *GeneratorSettings.model_fields,
    *(JudgeSettings.model_fields.keys() - {"judge_model", *TemplateSettings.model_fields}),
}

_INPUTS = ("data", "val", "test", "model", "base_model", "tokenizer", "reference", "teacher")
_REWRITTEN = ("model", "outputs", "episodes", "rollouts", "checkpoints", "sampled.jsonl")
_RESULTS = ("summary.json", "report.html", "config.yaml", "metrics.jsonl", "run.json")


def is_run_folder(run: Run) -> bool:
    """Whether `train` wrote here. Other programs write a run.json too, so its contents decide."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads((run.path / "run.json").read_bytes())
        if stored["format_version"] and stored["data"]["train"]["digest"]:
            return True
    for checkpoint in run.path.glob("checkpoints/state-*.safetensors"):  # run.json may be damaged
        with suppress(OSError, SafetensorError), safe_open(checkpoint, "numpy") as file:
            if "upweight" in (file.metadata() or {}):
                return True
    return False


def _foreign_results(run: Run, will_train: bool) -> Iterator[Path]:
    """What lies where the run will write its results, and cannot be from an earlier try."""
    if not run.begun:
        for pattern in (run.model.name, run.report.name, "outputs/*", "checkpoints/model-*"):
            yield from run.path.glob(pattern)
    elif will_train and run.model.exists() and not has_stored_settings(run.model):
        yield run.model


def _require_inputs_apart(run: Run, settings: Mapping[str, Any]) -> None:
    """Even a try that failed leaves episodes and samples, which the next one may be given."""
    for key in _INPUTS:
        for name in filter(None, as_list(settings.get(key))):
            path = expanded(name).resolve()
            if any(path.is_relative_to((run.path / own).resolve()) for own in _REWRITTEN):
                raise UserError(
                    f"{flag(key)} {name} lies where this run writes. "
                    "Move it, or choose another --out."
                )


@first_only
def require_free(
    run: Run, settings: Mapping[str, Any], resume: bool, defaults: Mapping[str, Any]
) -> None:
    """Refuse a folder that is in use, unless this is the same run resuming.

    A run that began before one of `defaults` was a setting has that default.
    """
    if not is_run_folder(run):
        require_unclaimed(run.path)
        return
    extends = resume and is_extended(run, settings)
    if in_the_way := next(_foreign_results(run, extends or not run.finished), None):
        raise UserError(
            f"{in_the_way} was not written by this run, which would replace it. "
            "Move it, or choose another --out."
        )
    if not run.begun:  # One that failed before its first update leaves its log and cache.
        _require_inputs_apart(run, settings)
        return
    if not resume:
        remedy = "continue it with --resume" + " and more --steps" * run.finished
        raise UserError(f"{run.path} already holds a run. Choose another --out, or {remedy}.")
    stored, free = {**defaults, **load_recipe(run.config)}, _FREE
    if extends:
        _require_extensible(run, settings)
        free = _FREE | {"steps", "epochs"}
    changed = [
        f"{flag(key)} was {stored.get(key)!r}, and is now {value!r}"
        for key, value in settings.items()
        if key not in free and stored.get(key, value) != value
    ]
    if changed:
        raise UserError(
            f"Cannot resume {run.path} with other settings: {'; '.join(changed)}. "
            "Restore them, or choose another --out."
        )


@first_only
def is_extended(run: Run, settings: Mapping[str, Any]) -> bool:
    """Whether these settings ask for more steps or epochs than the run in this folder has."""
    if not (run.begun and run.config.is_file()):
        return False
    stored = load_recipe(run.config)
    if steps := settings.get("steps"):
        if not stored.get("steps") and run.finished:
            return steps > run.summary["steps"]
        return steps > (stored.get("steps") or steps)
    return not stored.get("steps") and (settings.get("epochs") or 1) > (stored.get("epochs") or 1)


def _require_extensible(run: Run, settings: Mapping[str, Any]) -> None:
    if settings.get("rounds"):
        reason = "its updates were divided among its --rounds"
    elif not any(run.path.glob("checkpoints/state-*.safetensors")):
        reason = "its checkpoints are gone"
    else:
        return
    raise UserError(
        f"Cannot train {run.path} for longer: {reason}. "
        f"Start from its model instead, with --model {run.path} and another --out."
    )


@first_only
def reopen(run: Run) -> None:
    """Copy a finished run's results into earlier/. They also stay until new ones replace them."""
    if not run.finished:
        return
    with atomic(run.path / "earlier" / f"step-{run.summary['steps']}") as kept:
        kept.mkdir()
        for folder in filter(Path.is_dir, (run.model, run.path / "outputs")):
            shutil.copytree(folder, kept / folder.name, symlinks=True)
        for file in filter(Path.is_file, (run.path / name for name in _RESULTS)):
            shutil.copy2(file, kept)
    (run.path / CONTINUING).touch()


def mark_finished(run: Run) -> None:
    for name in (CONTINUING, PROGRESS_PAGE):
        (run.path / name).unlink(missing_ok=True)


def claimed(run: Run, data: Mapping[str, SplitIdentity]) -> AbstractContextManager[None]:
    """Lock the folder, and copy everything that is logged into its train.log."""
    return entered_by_first(_claimed(run, data))


@contextmanager
def _claimed(run: Run, data: Mapping[str, SplitIdentity]) -> Iterator[None]:
    in_use = f"Another run is writing {run.path}. Choose another --out."
    with writing(run.path), locked(run.path / LOCK, in_use):
        require_same_data(run, data)
        for folder in ("", "checkpoints", "earlier", "episodes", "outputs", "outputs/images"):
            remove_partial(run.path / folder)
        with _logging_to(run.path / "train.log"):
            yield


@first_only
def write_config(run: Run, settings: Mapping[str, Any]) -> None:
    write_text(run.config, yaml.dump(dict(settings), Dumper=_QuotingDumper, sort_keys=False))


class _QuotingDumper(yaml.SafeDumper):
    """Also quotes text such as 1e5, which recipes read as a number."""


_QuotingDumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[0-9_.]+([eE][-+]?[0-9]+)?$"), None
)


class _LogFile(logging.FileHandler):
    """Spells out control characters, and leaves a full disk for the run's next save to explain."""

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exception(), OSError):
            super().handleError(record)

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


@contextmanager
def _logging_to(path: Path) -> Iterator[None]:
    logger = logging.getLogger("upweight")
    handler = _LogFile(path, encoding="utf-8")
    logger.addHandler(handler)
    try:
        yield
    except UserError as error:
        handler.handle(logging.makeLogRecord({"msg": f"Error: {error}"}))
        raise
    finally:
        logger.removeHandler(handler)
        handler.close()
