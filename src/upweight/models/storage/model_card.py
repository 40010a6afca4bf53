"""The README.md of a saved model: what it is, whether it got better, and how to load it."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import ModelCard

from upweight import __version__
from upweight.errors import UserError
from upweight.runtime.files import atomic
from upweight.runtime.terminal import printable
from upweight.settings.stored import stored_settings

_FILE = "README.md"
_TAG = "upweight"
_LOADS = "It loads with {} alone."


def write_model_card(
    folder: Path, base: str, facts: Mapping[str, Any], paragraphs: Sequence[str] = ()
) -> None:
    """`paragraphs` are plain text, such as the verdict and its warnings."""
    header: dict[str, object] = {"tags": [_TAG], **_origin(folder, base)}
    loading = _LOADS.format("PEFT" if header["library_name"] == "peft" else "transformers")
    if stored_settings(str(folder)).get("image_features"):
        loading = "It is a fusion T5, which transformers lacks: use `upweight.load_policy`."
    listed = yaml.safe_dump({key: _named(fact) for key, fact in facts.items()}, sort_keys=False)
    lines = [
        f"---\n{yaml.safe_dump({key: value for key, value in header.items() if value})}---\n",
        f"# A model trained with upweight {__version__}\n",
        *(f"{_as_text(paragraph)}\n" for paragraph in paragraphs),
        # Indented, so that nothing in a user's paths or templates is read as markup.
        *(f"    {line}" for line in listed.splitlines()),
        f"\n{loading} `upweight.json`, where present, records how its prompts were laid out.\n",
    ]
    (folder / _FILE).write_text("\n".join(lines), encoding="utf-8")


def update_model_card(folder: Path, old: Sequence[str], new: Sequence[str]) -> bool:
    """Put the paragraphs `new` in place of `old`, and keep all that the card's owner wrote.

    Returns False if there is no card.
    """
    if not (card := folder / _FILE).is_file():
        return False
    # As bytes, so that the owner's encoding and line ends stay.
    text, added = card.read_bytes(), "\n\n".join(map(_as_text, new)).encode()
    if added in text and (not old or _as_text(old[0]).encode() not in text):
        return True
    for paragraph in old[1:]:
        text = re.sub(re.escape(_as_text(paragraph).encode()) + rb"\s*", b"", text, count=1)
    if old and (verdict := _as_text(old[0]).encode()) in text:
        text = text.replace(verdict, added, 1)
    else:
        text += b"\nAfter further training: " + added + b"\n"
    with atomic(card) as scratch:
        scratch.write_bytes(text)
    return True


def carry_model_card(adapter: Path, folder: Path, base: str, note: str) -> None:
    """An adapter's card, with its verdict and its owner's edits, for a copy that differs."""
    try:
        card = ModelCard(adapter.joinpath(_FILE).read_text(encoding="utf-8"))
    except FileNotFoundError:
        write_model_card(folder, base, {"adapter": str(adapter), "base_model": base}, [note])
        return
    except (ValueError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read {adapter / _FILE}. Mend or remove it.\n{error}") from None
    for key, value in _origin(folder, base).items():
        card.data[key] = value
    if card.data.get("library_name") == "transformers":
        card.text = card.text.replace(_LOADS.format("PEFT"), _LOADS.format("transformers"))
    card.text = f"{card.text.rstrip()}\n\n{_as_text(note)}\n"
    card.save(folder / _FILE)


def _origin(folder: Path, base: str) -> dict[str, str | None]:
    return {
        "library_name": "peft" if (folder / "adapter_config.json").exists() else "transformers",
        "base_model": None if Path(base).exists() else base,
    }


def _named(fact: Any) -> Any:
    """A card may be published, and the folders that lead to a file are nobody else's business."""
    if isinstance(fact, list):
        return list(map(_named, fact))
    return Path(fact).name if isinstance(fact, str) and Path(fact).is_absolute() else fact


def _as_text(paragraph: str) -> str:
    """So that no name or answer that it quotes becomes a link, an image or HTML."""
    return re.sub(r"[\\<\[]", r"\\\g<0>", printable(" ".join(paragraph.split())))
