"""`export`: a run's model as a folder of its own, or on the Hugging Face Hub."""

import logging
import shlex
import shutil
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from textwrap import shorten
from typing import Any

import torch
from peft import PeftConfig

from upweight.commands.inputs import warn_if_untrained
from upweight.data.tokenizing.codec import TextCodec
from upweight.engine.hardware import Hardware
from upweight.errors import UserError
from upweight.evaluation import trained_prompts
from upweight.models.build import build_codec
from upweight.models.layers.adapters import merged
from upweight.models.layers.value_head import HEAD_FILE, MARKER_FILE
from upweight.models.storage import ollama
from upweight.models.storage.compatibility import keep_rotary_keys, keep_sentencepiece_file
from upweight.models.storage.hub import HubRepository
from upweight.models.storage.model_card import carry_model_card
from upweight.models.storage.own_files import (
    CRITIC_FOLDER,
    leads_outside,
    own_files,
    require_no_outside_links,
)
from upweight.models.storage.saving import has_chat_setup, save_chat_setup, save_weights
from upweight.models.storage.source import ModelSource, read_json
from upweight.models.storage.weights import load_model
from upweight.runtime.files import created, require_unused
from upweight.settings.base import as_list
from upweight.settings.commands import ExportSettings
from upweight.settings.model import ModelSettings
from upweight.settings.prompts import PromptSettings
from upweight.settings.stored import (
    model_folder,
    store_settings,
    stored_settings,
    stored_system_prompt,
)

_LABEL_KEYS = ("id2label", "label2id", "problem_type")

log = logging.getLogger(__name__)


def export(settings: ExportSettings) -> Path | None:
    """Returns the folder, unless the model was only pushed."""
    settings = settings.model_copy(update={"merge": settings.merge or settings.ollama})
    out = Path(settings.out).expanduser() if settings.out else None
    if out:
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
    warn_if_untrained(settings.run)
    source, folder = ModelSource.find(loading), Path(model_folder(settings.run))
    if not (settings.merge and source.adapter):
        if not folder.is_dir():
            raise UserError(f"{settings.run} is no run folder or model folder.")
        if out and out.resolve().is_relative_to(folder.resolve()):
            raise UserError(f"{out} lies inside the model. Choose another --out.")
    if settings.push_to_hub:
        require_no_outside_links(folder)
    # A bad name or token is reported now, and not after a long merge.
    hub = HubRepository(settings.push_to_hub, settings.public) if settings.push_to_hub else None
    modelfile = _modelfile(settings.run, source) if settings.ollama else None
    with TemporaryDirectory() as temporary:
        written = out or Path(temporary, "model")
        with created(written) as scratch:
            _write(settings, loading, source, scratch)
            if modelfile:
                (scratch / ollama.FILE).write_text(modelfile, encoding="utf-8")
        if out:
            log.info("Wrote %s.", out)
        if modelfile:
            log.info("Next: ollama create NAME -f %s", shlex.quote(str(written / ollama.FILE)))
        if hub:
            hub.push(written)
            log.info("Pushed to %s, which is %s.", hub.url, hub.visibility)
            _say_what_stayed(
                written, source.base if source.adapter and not settings.merge else None
            )
    return out


def _codec(source: ModelSource, stored: Mapping[str, Any]) -> TextCodec:
    prompts = {k: v for k, v in stored.items() if k in PromptSettings.model_fields}
    return build_codec(None, source, PromptSettings.parse(prompts))


def _modelfile(run: str, source: ModelSource) -> str:
    if source.is_classifier or source.config.is_encoder_decoder:
        raise UserError("Ollama runs causal language models. Export this one without --ollama.")
    stored = stored_settings(run)
    if stored.get("chat") is None:
        stored |= {"chat": _codec(source, stored).is_instruction_tuned}
    codec = _codec(source, stored)
    if "tool_calls" in str(codec.settings.chat_template or codec.tokenizer.chat_template):
        log.warning("The Modelfile's template writes conversations, but no tools or calls.")
    return ollama.modelfile(codec, stored_system_prompt(run), as_list(stored.get("stop") or []))


def _say_what_stayed(folder: Path, base: str | None) -> None:
    files = set(filter(Path.is_file, folder.rglob("*"))) - set(own_files(folder))
    left = sorted(str(path.relative_to(folder)) for path in files)
    if stored_system_prompt(str(folder)):
        left.insert(0, "the system prompt")
    if left:
        log.info("Not pushed: %s.", shorten(", ".join(left), 400, placeholder=" ..."))
    features = stored_settings(str(folder)).get("image_features")
    remedies = {
        features: "Others must give --image-features.",
        base: "Push with --merge, or with that model's hub id as --base-model.",
    }
    for place, remedy in remedies.items():
        if place and Path(place).exists():
            log.warning("The model needs %s, which only this machine has. %s", place, remedy)


def _write(
    settings: ExportSettings, loading: ModelSettings, source: ModelSource, out: Path
) -> None:
    folder, stored = Path(model_folder(settings.run)), stored_settings(settings.run)
    note = ""
    if merges := settings.merge and source.adapter:
        save_weights(_merged(source, loading).to(getattr(torch, settings.dtype)), out)
        _copy_extras(folder, out)
        stored = stored and stored | {"quantize": "none"}
        note = f"The adapter was merged into {settings.dtype} weights"
    else:
        _copy(folder, out)
        if (out / "config.json").is_file():
            keep_rotary_keys(out)
        if settings.base_model:
            config = PeftConfig.from_pretrained(folder)
            config.base_model_name_or_path = source.base
            config.save_pretrained(out)
            note = "The model under the adapter was named anew"
    if note:
        if stored:  # Rewritten without the signature of the old base model.
            store_settings(stored, out, system_prompt=stored_system_prompt(settings.run))
        carry_model_card(folder, out, source.base, f"{note}, and not measured again.")
    if not source.is_classifier:
        codec = _codec(source, stored)
        if merges or not has_chat_setup(codec, source.generation_config):
            save_chat_setup(codec, source.generation_config, out)
    elif merges:
        source.tokenizer.save_pretrained(out)
    if merges:
        keep_sentencepiece_file(source.tokenizer, out, source.base)


def _copy(folder: Path, out: Path) -> None:
    """As new files, whose mode the umask decides. Stray links to elsewhere are not followed."""
    own = own_files(folder)

    def stray_links(place: str, names: list[str]) -> list[str]:
        paths = (Path(place, name) for name in names)
        stray = [p for p in paths if p not in own and (leads_outside(p, folder) or not p.exists())]
        for path in stray:
            log.info("%s is a link that leads out of the model, and is left out.", path)
        return [path.name for path in stray]

    shutil.copytree(folder, out, ignore=stray_links, copy_function=shutil.copyfile)


def _copy_extras(folder: Path, out: Path) -> None:
    if (folder / CRITIC_FOLDER).is_dir():
        _copy(folder / CRITIC_FOLDER, out / CRITIC_FOLDER)
    for name in (HEAD_FILE, MARKER_FILE, trained_prompts.FILE):
        if (folder / name).is_file():
            shutil.copyfile(folder / name, out / name)


def _merged(source: ModelSource, settings: ModelSettings) -> Any:
    """In fp32. A 4-bit base is dequantized first, since the adapter was trained on those values."""
    options: dict[str, Any] = {"dequantize": True, "as_classifier": source.is_classifier}
    if source.is_classifier:
        # Only the labels: the rest, such as a grown vocabulary, does not describe the base.
        config = read_json(model_folder(settings.model), "config.json") or {}
        options |= {key: config[key] for key in _LABEL_KEYS if key in config}
    return merged(load_model(source, settings, Hardware.choose(settings), torch.float32, **options))
