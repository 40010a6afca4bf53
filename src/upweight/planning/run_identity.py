"""run.json: the models and code that a run began with, to notice a change."""

import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import xxhash

from upweight.errors import UserError
from upweight.models.storage.signature import folder_signature
from upweight.planning.changes import require_same_models
from upweight.rewards.total import by_unique_name
from upweight.run import Run
from upweight.runtime.cache import digest
from upweight.runtime.files import expanded, write_text
from upweight.runtime.processes import first_only
from upweight.runtime.user_modules import imported_files
from upweight.runtime.versions import NewerFormatError, read_versioned
from upweight.settings.rewards import RewardSpec

FORMAT_VERSION = 1

log = logging.getLogger(__name__)


def model_signatures(run: Run) -> dict[str, str | None]:
    """By the setting that names each model. A reward's key is "reward", and its name."""
    return _identity(run).get("models", {}) if run.begun else {}


def reward_signatures(specs: Sequence[RewardSpec]) -> dict[str, str | None]:
    """Of each reward's local model, or of the corpus that its weights are fitted on."""
    found = {}
    for name, spec in by_unique_name(specs).items():
        if spec.named_model:
            found[f"reward {name}"] = folder_signature(spec.named_model)
        elif spec.corpus and (corpus := expanded(spec.corpus)).is_file():
            found[f"reward {name}"] = xxhash.xxh3_64_hexdigest(corpus.read_bytes())
    return found


@first_only
def note_models(run: Run, signatures: Mapping[str, str | None]) -> None:
    """Refuses any that the run did not begin with."""
    stored = _identity(run)
    require_same_models(run.path, stored.get("models", {}), signatures)
    _store_identity(run, stored | {"models": signatures})


@first_only
def note_edited_code(run: Run, settings: Mapping[str, Any], step: int) -> list[str]:
    """Warn of edits to the user's files, and return all such warnings of the run.

    They are not refused, since a reward that failed is mended and the run then resumed.
    """
    stored, code = _identity(run), _code_digests(settings)
    edits = list(stored.get("edits", ()))
    for file in _edited(stored, code):
        edits.append(f"{file} was edited after update {step}, so the run used two versions.")
        log.warning(
            "%s If it now scores or acts otherwise, restore it or start in another --out.",
            edits[-1],
        )
    _store_identity(run, stored | {"code": code, "edits": edits})
    return edits


@first_only
def warn_of_later_edits(run: Run, settings: Mapping[str, Any]) -> None:
    """For a finished run, which its command does not repeat."""
    for file in _edited(_identity(run), _code_digests(settings)):
        log.warning("%s was edited since. To train with it as it is now, use another --out.", file)


def _edited(stored: Mapping[str, Any], code: Mapping[str, str]) -> list[str]:
    return [file for file, was in stored.get("code", {}).items() if code.get(file, was) != was]


def _code_digests(settings: Mapping[str, Any]) -> dict[str, str]:
    """Of the file of every FILE.py:NAME, and of the user's modules that those import."""
    uses = [one if isinstance(one, str) else one["use"] for one in settings.get("reward", ())]
    uses += [settings["method"], settings.get("environment"), *settings.get("tools", ())]
    files = (Path(str(use).rpartition(":")[0]) for use in uses)
    named = [file for file in files if file.suffix == ".py" and file.is_file()]
    imported = (other for file in named for other in imported_files(file))
    return {str(file): digest(file.read_bytes()) for file in (*named, *imported)}


def _identity(run: Run) -> dict[str, Any]:
    """What the run began with."""
    try:
        return read_versioned(
            run.path / "run.json", FORMAT_VERSION, "Changes to the models cannot be seen."
        )
    except NewerFormatError:
        raise
    except UserError as error:
        log.warning("%s", error)
        return {}


def _store_identity(run: Run, identity: Mapping[str, Any]) -> None:
    write_text(run.path / "run.json", json.dumps({"format_version": FORMAT_VERSION, **identity}))
