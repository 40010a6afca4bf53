"""The folder that a run writes, and the right to write it."""

import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from upweight.errors import UserError
from upweight.run import CONTINUING, Run
from upweight.runtime.files import atomic, expanded, remove_partial, write_text, writing
from upweight.runtime.locks import LOCK, locked, require_unclaimed
from upweight.runtime.processes import entered_by_first, first_only
from upweight.settings.base import as_list, flag
from upweight.settings.stored import has_stored_settings
from upweight.training.run_log import logging_to

PROGRESS_PAGE = "progress.html"
"""The page of a run that is being made longer, whose finished report stays meanwhile."""

_INPUTS = ("data", "val", "test", "model", "base_model", "tokenizer", "reference", "teacher")
_REWRITTEN = ("model", "outputs", "episodes", "rollouts", "checkpoints", "sampled.jsonl")
_RESULTS = ("summary.json", "report.html", "config.yaml", "metrics.jsonl", "run.json", "plan.json")


def is_run_folder(run: Run) -> bool:
    """Whether `train` wrote here. Other programs write a run.json too, so its contents decide."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads((run.path / "run.json").read_bytes())
        if stored["format_version"] and isinstance(stored["models"], dict):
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
def require_free(run: Run, settings: Mapping[str, Any], resumes: bool, will_train: bool) -> None:
    """Refuse a folder that is in use, unless this is the same run resuming."""
    if not is_run_folder(run):
        require_unclaimed(run.path)
    elif in_the_way := next(_foreign_results(run, will_train), None):
        raise UserError(
            f"{in_the_way} was not written by this run, which would replace it. "
            "Move it, or choose another --out."
        )
    elif not run.begun:  # One that failed before its first update leaves its log and cache.
        _require_inputs_apart(run, settings)
    elif not resumes:
        remedy = "continue it with --resume" + " and more --steps" * run.finished
        raise UserError(f"{run.path} already holds a run. Choose another --out, or {remedy}.")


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


def claimed(run: Run, resumes: bool, messages: Sequence[str]) -> AbstractContextManager[None]:
    """Lock the folder, and copy `messages` and all later ones into its train.log."""
    return entered_by_first(_claimed(run, resumes, messages))


@contextmanager
def _claimed(run: Run, resumes: bool, messages: Sequence[str]) -> Iterator[None]:
    in_use = f"Another run is writing {run.path}. Choose another --out."
    with writing(run.path), locked(run.path / LOCK, in_use):
        if run.begun and not resumes:  # It began while this one read its data.
            raise UserError(in_use)
        if not run.begun:
            write_text(run.path / "run.json", json.dumps({"format_version": 1, "models": {}}))
        for folder in ("", "checkpoints", "earlier", "episodes", "outputs", "outputs/images"):
            remove_partial(run.path / folder)
        with logging_to(run.path / "train.log", messages):
            yield
