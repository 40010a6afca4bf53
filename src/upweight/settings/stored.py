"""The settings that travel with a trained model, so that it is used as it was trained."""

import json
from pathlib import Path
from typing import Any

from upweight.runtime.versions import read_versioned
from upweight.settings.base import Settings, anchored
from upweight.settings.prompts import PromptSettings

FORMAT_VERSION = 1
_FILE = "upweight.json"
_OF_ONE_RUN = {"data_version", "turns", "chat_template_date"}
_KEYS = {"stop", "quantize", "double_quantize", "image_features"}
_KEYS |= PromptSettings.model_fields.keys() - _OF_ONE_RUN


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
    kept = {key: value for key, value in dict(values).items() if key in _KEYS}
    if features := kept.pop("image_features", None):
        kept["image_features"] = anchored(features)
    content = {"format_version": FORMAT_VERSION, "settings": kept}
    if base_signature:
        content["base_signature"] = base_signature
    if system_prompt:
        content["system_prompt"] = system_prompt
    (folder / _FILE).write_text(json.dumps(content, indent=2), encoding="utf-8")


def has_stored_settings(folder: Path) -> bool:
    return (folder / _FILE).is_file()


def stored_settings(model: str) -> dict[str, Any]:
    return _stored(model).get("settings", {})


def stored_system_prompt(model: str) -> str | None:
    """It came from the training data, so it is no setting, and other data does not get it."""
    return _stored(model).get("system_prompt")


def stored_base_signature(adapter: str) -> str | None:
    return _stored(adapter).get("base_signature")


def _stored(model: str) -> dict[str, Any]:
    path = Path(model_folder(model)) / _FILE
    if not path.is_file():
        return {}
    return read_versioned(path, FORMAT_VERSION, "Restore it, or remove it.", settings=dict)
