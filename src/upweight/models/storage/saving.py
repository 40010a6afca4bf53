"""Writing a model in plain transformers or PEFT format."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from peft import PeftModel

from upweight import __version__
from upweight.settings.stored import stored_settings


def save_model(model: Any, tokenizer: Any, folder: Path) -> None:
    """For a vision-language model, `tokenizer` is the processor that holds it."""
    if isinstance(model, PeftModel):
        # Added tokens' rows are in the adapter; the rest of the embedding has not changed.
        embeddings = getattr(model, "saves_embeddings", False)
        model.save_pretrained(folder, save_embedding_layers=embeddings)
    else:
        model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def write_model_card(folder: Path, base: str, facts: Mapping[str, object], verdict: str) -> None:
    is_adapter = (folder / "adapter_config.json").exists()
    loading = f"It loads with {'PEFT' if is_adapter else 'transformers'} alone."
    if stored_settings(str(folder)).get("image_features"):
        loading = "It is a fusion T5, which transformers lacks: use `upweight.load_policy`."
    header: dict[str, object] = {
        "library_name": "peft" if is_adapter else "transformers",
        "tags": ["upweight"],
    }
    if not Path(base).exists():
        header["base_model"] = base
    lines = [
        f"---\n{yaml.safe_dump(header)}---\n",
        f"# A model trained with upweight {__version__}\n",
        f"{verdict}\n",
        # Indented, so that nothing in a user's paths or templates is read as markup.
        *(f"    {line}" for line in yaml.safe_dump(dict(facts), sort_keys=False).splitlines()),
        f"\n{loading} `upweight.json`, where present, records how its prompts were laid out.\n",
    ]
    (folder / "README.md").write_text("\n".join(lines), encoding="utf-8")
