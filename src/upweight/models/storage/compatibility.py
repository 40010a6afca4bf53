"""What other programs need in a saved model, and transformers leaves out."""

import json
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import load_state_dict
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, cached_file

from upweight.models.storage.own_files import leads_outside
from upweight.models.storage.source import LOAD_FAILURES, load_tokenizer, weight_files

_ROTARY_KEY = re.compile(r"(^|_)(rope|rotary)_")
_DRAFT_LAYERS = ("mtp_num_hidden_layers", "num_nextn_predict_layers", "num_mtp_modules")
_SENTENCEPIECE_FILES = ("tokenizer.model", "spiece.model", "spm.model", "sentencepiece.bpe.model")


def keep_rotary_keys(folder: Path, base: str = "") -> None:
    """Adds `rope_theta` and its kin to config.json, for readers that lack `rope_parameters`."""
    config, original = _config(folder), _config(_local(base, "config.json"))
    before = json.dumps(config)
    parts = [(config, original)]
    parts += [(v, original.get(k) or original) for k, v in config.items() if k.endswith("_config")]
    for part, source in parts:
        if not (isinstance(part, dict) and (rope := dict(part.get("rope_parameters") or {}))):
            continue
        older = {}
        if theta := rope.pop("rope_theta", None):  # Otherwise each kind of layer has its own.
            older["rope_theta"] = theta
            if fraction := rope.pop("partial_rotary_factor", None):
                older["partial_rotary_factor"] = fraction
            older["rope_scaling"] = rope if rope.keys() - {"rope_type"} else None
        older |= {key: value for key, value in source.items() if _ROTARY_KEY.search(key)}
        part |= {key: value for key, value in older.items() if key not in part}
    if json.dumps(config) != before:
        _write_json(folder / "config.json", config)


def keep_unloaded_weights(model: Any, folder: Path) -> None:
    """Copies the base's weights that `model` has no layer for, such as a draft head."""
    if not (base := _local(model.name_or_path, "config.json")):
        return
    stored, saved = weight_files(str(base)), weight_files(str(folder))
    tied = {k: w for k, w in model.state_dict().items() if k in model.all_tied_weights_keys}
    lost = stored.keys() - saved.keys() - tied.keys() - revert_weight_conversion(model, tied).keys()
    if not lost:
        return
    config, original = _config(folder), _config(base)
    is_same_layout = (
        all(name in stored or "lm_head" in name for name in saved)
        and config.get("model_type") == original.get("model_type")
        and "quantization_config" not in original
    )
    if not is_same_layout:  # Unloaded weights cannot be told from renamed or converted ones.
        for part in (config, config.get("text_config") or {}):
            part |= {key: 0 for key in _DRAFT_LAYERS if key in part}
        _write_json(folder / "config.json", config)
        return
    kept: dict[str, Tensor] = {}
    for file in {stored[name] for name in lost}:
        weights = load_state_dict(str(base / file))
        kept |= {name: _cast(weights[name], model) for name in lost & weights.keys()}
    _append(kept, folder / max(saved.values()))


def keep_sentencepiece_file(tokenizer: Any, folder: Path, base: str = "") -> None:
    """llama.cpp's converter needs it. `base` supplies it if the vocabulary extends the base's."""
    for source in dict.fromkeys([tokenizer.name_or_path, base]):
        for name in _SENTENCEPIECE_FILES:
            place = _local(source, name)
            if not place or (folder / name).exists() or leads_outside(place / name, place):
                continue
            if source == tokenizer.name_or_path or _extends(tokenizer, source):
                shutil.copyfile(place / name, folder / name)
                added = tokenizer.get_added_vocab().items()
                if beyond := {text: id_ for text, id_ in added if id_ >= tokenizer.vocab_size}:
                    _write_json(folder / "added_tokens.json", beyond)


def _extends(tokenizer: Any, base: str) -> bool:
    with suppress(*LOAD_FAILURES):
        return load_tokenizer(base).get_vocab().items() <= tokenizer.get_vocab().items()
    return False


def _local(model: str, file: str) -> Path | None:
    """The folder that has this file. A base that has gone must not keep a run from being saved."""
    with suppress(*LOAD_FAILURES):
        if model and (path := cached_file(model, file, local_files_only=True)):
            return Path(path).parent
    return None


def _config(folder: Path | None) -> dict[str, Any]:
    return json.loads((folder / "config.json").read_bytes()) if folder else {}


def _write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def _cast(weight: Tensor, model: Any) -> Tensor:
    dtype = model.dtype if weight.is_floating_point() else weight.dtype
    return weight.to(dtype, copy=True).contiguous()  # safetensors refuses shared memory.


def _append(weights: dict[str, Tensor], file: Path) -> None:
    grown = file.with_suffix(".grown")
    save_file(load_file(file) | weights, grown, {"format": "pt"})
    grown.replace(file)
    if (path := file.with_name(SAFE_WEIGHTS_INDEX_NAME)).is_file():
        index = json.loads(path.read_bytes())
        index["weight_map"] |= dict.fromkeys(weights, file.name)
        index["metadata"]["total_size"] += sum(weight.nbytes for weight in weights.values())
        _write_json(path, index)
