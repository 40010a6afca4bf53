"""The settings that travel with a trained model, so that it is used as it was trained."""

import json
import logging
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, JsonValue, PositiveInt, ValidationError

from upweight.errors import UserError
from upweight.runtime.versions import read_versioned
from upweight.settings.base import Settings, anchored, flag

FORMAT_VERSION = 1
FILE = "upweight.json"
_REMEDY = "Restore it, or remove it."
_HARMLESS = {"max_prompt_tokens"}
"""Ignored without a warning: a limit that fitted the training data says nothing of other data."""

log = logging.getLogger(__name__)


class _HowToAsk(BaseModel, defer_build=True):
    """All that a model's folder may set. It may be a stranger's, so none names code or a server."""

    prompt_template: str | None = None
    chat: bool | None = None
    chat_template: Annotated[str, Field(pattern=r"\{[{%]")] | None = None
    """Jinja source. The flag also takes a path, which would let a folder read any file."""
    chat_template_kwargs: dict[str, JsonValue] = {}
    stop: list[str] | str = []
    max_completion_tokens: PositiveInt | None = None
    max_image_size: PositiveInt | None = None
    image_features: Annotated[str, Field(min_length=1)] | None = None
    quantize: Literal["none", "nf4", "fp4"] = "none"
    double_quantize: bool = True


class _Stored(BaseModel, defer_build=True):
    settings: _HowToAsk = _HowToAsk.model_construct()
    base_signature: str | None = None
    system_prompt: str | None = None


def model_folder(name: str) -> str:
    """A run folder stands for its best model. Any other name stands for itself."""
    folder = Path(name).expanduser()
    if (folder / "model").is_dir() and not (folder / "config.json").exists():
        return str((folder / "model").absolute())
    return str(folder.absolute()) if folder.exists() else name


def store_settings(
    values: Settings | dict[str, Any],
    folder: Path,
    base_signature: str | None = None,
    system_prompt: str | None = None,
) -> None:
    """`base_signature` is of the model under an adapter."""
    kept = {key: value for key, value in dict(values).items() if key in _HowToAsk.model_fields}
    if features := kept.pop("image_features", None):
        kept["image_features"] = anchored(features)
    content = {"format_version": FORMAT_VERSION, "settings": kept}
    if base_signature:
        content["base_signature"] = base_signature
    if system_prompt:
        content["system_prompt"] = system_prompt
    (folder / FILE).write_text(json.dumps(content, indent=2), encoding="utf-8")


def has_stored_settings(folder: Path) -> bool:
    return (folder / FILE).is_file()


def stored_settings(model: str) -> dict[str, Any]:
    return _stored(model).settings.model_dump(exclude_unset=True)


def stored_system_prompt(model: str) -> str | None:
    """It came from the training data, so it is no setting, and further training does not get it."""
    return _stored(model).system_prompt


def stored_base_signature(adapter: str) -> str | None:
    return _stored(adapter).base_signature


def public_record(path: Path) -> dict[str, Any]:
    """Without the system prompt, which came from the training data."""
    fields = {"settings", "base_signature"}
    record = _stored(str(path.parent)).model_dump(include=fields, exclude_unset=True)
    return {"format_version": FORMAT_VERSION, **record}


def _stored(model: str) -> _Stored:
    path = Path(model_folder(model)) / FILE
    if not path.is_file():
        return _Stored()
    record = read_versioned(path, FORMAT_VERSION, _REMEDY, settings=dict)
    if others := record["settings"].keys() - _HowToAsk.model_fields.keys() - _HARMLESS:
        _warn_once(path, ", ".join(ascii(flag(key)) for key in sorted(others)))
    try:
        return _Stored.model_validate(record)
    except ValidationError as error:
        place = error.errors()[0]["loc"][:2][-1]
        raise UserError(f"Cannot read {path}: its {place} is not valid. {_REMEDY}") from None


@cache
def _warn_once(path: Path, flags: str) -> None:
    log.warning("%s may only say how to ask the model, so these are ignored: %s.", path, flags)
