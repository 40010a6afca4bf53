"""`export`: a run's model as a folder of its own."""

import logging
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import PeftConfig

from upweight.errors import UserError
from upweight.models.adapters import merged
from upweight.models.build import build_codec
from upweight.models.critic import CRITIC_FOLDER
from upweight.models.hardware import Hardware
from upweight.models.storage.saving import (
    has_chat_setup,
    save_chat_setup,
    save_weights,
    write_model_card,
)
from upweight.models.storage.source import ModelSource, read_json
from upweight.models.storage.weights import load_language_model, load_weights
from upweight.models.value_head import HEAD_FILE, MARKER_FILE
from upweight.runtime.files import created, require_unused
from upweight.settings.commands import ExportSettings
from upweight.settings.model import ModelSettings
from upweight.settings.prompts import PromptSettings
from upweight.settings.stored import model_folder, store_settings, stored_settings

_LABEL_KEYS = ("id2label", "label2id", "problem_type")

log = logging.getLogger(__name__)


def export(settings: ExportSettings) -> Path:
    out = Path(settings.out).expanduser()
    require_unused(out)
    stored = stored_settings(settings.run)
    loading = ModelSettings(
        model=settings.run,
        base_model=settings.base_model,
        trust_remote_code=settings.trust_remote_code,
        dtype="float32",
        device="cpu",
        **{key: value for key, value in stored.items() if key in ModelSettings.model_fields},
    )
    source, folder = ModelSource.find(loading), Path(model_folder(settings.run))
    merges = settings.merge and source.adapter
    if not merges:
        if not folder.is_dir():
            raise UserError(f"{settings.run} is no run folder or model folder.")
        if out.resolve().is_relative_to(folder.resolve()):
            raise UserError(f"{out} lies inside the model. Choose another --out.")
    with created(out) as scratch:
        if merges:
            save_weights(_merged(source, loading).to(getattr(torch, settings.dtype)), scratch)
            _copy_critic(folder, scratch)
            if stored:
                store_settings(stored | {"quantize": "none"}, scratch)
            facts = {"adapter": settings.run, "base_model": source.base}
            write_model_card(scratch, source.base, facts, "The adapter is merged into the weights.")
        else:
            shutil.copytree(folder, scratch)
            if settings.base_model:
                config = PeftConfig.from_pretrained(folder)
                config.base_model_name_or_path = source.base
                config.save_pretrained(scratch)
                if stored:  # Without the signature of the base that it had.
                    store_settings(stored, scratch)
        if not source.is_classifier:
            prompts = {k: v for k, v in stored.items() if k in PromptSettings.model_fields}
            codec = build_codec(None, source, PromptSettings.parse(prompts))
            # A copy needs it only if an earlier version saved the model.
            if merges or not has_chat_setup(codec, source.generation_config):
                save_chat_setup(codec, source.generation_config, scratch)
        elif merges:
            source.tokenizer.save_pretrained(scratch)
    log.info("Wrote %s.", out)
    return out


def _copy_critic(folder: Path, out: Path) -> None:
    if (folder / CRITIC_FOLDER).is_dir():
        shutil.copytree(folder / CRITIC_FOLDER, out / CRITIC_FOLDER)
    for name in (HEAD_FILE, MARKER_FILE):
        if (folder / name).is_file():
            shutil.copy(folder / name, out)


def _merged(source: ModelSource, settings: ModelSettings) -> Any:
    """In fp32. A 4-bit base is dequantized first, since the adapter was trained on those values."""
    hardware = Hardware.choose(settings)
    if not source.is_classifier:
        model = load_language_model(source, settings, hardware, torch.float32, dequantize=True)
        return merged(model)
    # Only the labels: the rest, such as a grown vocabulary, does not describe the base.
    config = read_json(model_folder(settings.model), "config.json") or {}
    labels = {key: config[key] for key in _LABEL_KEYS if key in config}
    kind = transformers.AutoModelForSequenceClassification
    model = load_weights(
        kind, source, settings, hardware, torch.float32, new_head=True, dequantize=True, **labels
    )
    return merged(model)
