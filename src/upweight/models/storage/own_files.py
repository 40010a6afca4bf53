"""Which of a folder's files are its model's own, and what of them may be published."""

import json
import os
import re
from pathlib import Path
from typing import Any

from upweight.errors import UserError
from upweight.settings import stored

CRITIC_FOLDER = "critic"
LOADED_FILES = (
    *("config.json", "generation_config.json", "adapter_config.json", stored.FILE),
    *("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model-*-of-*.bin", "pytorch_model.bin.index.json"),
    *("adapter_model.safetensors", "adapter_model.bin"),
    *("value_head.safetensors", "value_head.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tekken.json", "tiktoken.model", "bpe.codes"),
    *("tokenizer.model", "spiece.model", "spm.model", "sentencepiece.bpe.model"),
    *("source.spm", "target.spm", "target_vocab.json", "vocab-src.json", "vocab-tgt.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *("modeling_*.py", "configuration_*.py", "tokenization_*.py", "*processing_*.py"),
)
"""What a program that loads the model may read."""

_CARD = "README.md"
_DOCUMENTS = (_CARD, "LICENSE", "LICENSE.md", "LICENSE.txt", "NOTICE", "NOTICE.txt")
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_NAMES_A_PLACE = re.compile(r"(_path|_file|_dir|image_features)$")
_PATH = re.compile(r"""(?<![\w:/.<~-])(?:~|/[\w.-]+|[A-Z]:)(?:[/\\][^\s/\\'"`()<>,;]+)+""")
_BASE_IN_CARD = re.compile(r"^(?:base_model: |- base_model:adapter:)(.+)\n", re.MULTILINE)


def own_files(folder: Path) -> list[Path]:
    patterns = (*LOADED_FILES, *_DOCUMENTS, *(f"{CRITIC_FOLDER}/{one}" for one in LOADED_FILES))
    return sorted({path for one in patterns for path in folder.glob(one) if path.is_file()})


def leads_outside(path: Path, folder: Path) -> bool:
    """Through a symbolic link. A snapshot in the Hub's cache is made of links to its blobs."""
    target, folder = path.resolve(), folder.resolve()
    if "snapshots" in folder.parts and "blobs" in target.parts:
        cache = Path(*folder.parts[: folder.parts.index("snapshots")]).parent
        return not target.is_relative_to(cache)
    return not target.is_relative_to(folder)


def require_no_outside_links(folder: Path) -> None:
    for path in own_files(folder):
        if leads_outside(path, folder):
            raise UserError(
                f"{path} links to {path.resolve()}, outside the model, so nothing was pushed. "
                "To publish that file, replace the link with a copy of it."
            )


def published(path: Path) -> Path | bytes:
    """The file, or its contents without the system prompt and this machine's paths."""
    if path.name == _CARD:
        text = path.read_text(encoding="utf-8", errors="replace")
        text = _BASE_IN_CARD.sub(lambda line: "" if _is_local(line[1]) else line[0], text)
        return _PATH.sub(_last_name, text).encode()
    if not (path.name.endswith("config.json") or path.name == stored.FILE):
        return path
    content = json.loads(path.read_bytes())
    public = _without_paths(stored.public_record(path) if path.name == stored.FILE else content)
    return path if public == content else json.dumps(public, indent=2).encode()


def _without_paths(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {
        key: _without_paths(inner)
        for key, inner in value.items()
        if not (isinstance(inner, str) and _NAMES_A_PLACE.search(key) and _is_local(inner))
    }


def _is_local(name: str) -> bool:
    return not _HUB_ID.fullmatch(name) or os.path.exists(name)  # noqa: PTH110 (never raises)


def _last_name(path: re.Match[str]) -> str:
    """A route such as /v1/models begins with no folder of this machine, and stays."""
    first, second, *_ = parts = re.split(r"[/\\]", path[0])
    return parts[-1] if first or Path("/", second).is_dir() else path[0]
