"""Writing a model in plain transformers or PEFT format."""

import copy
from pathlib import Path
from typing import Any

from peft import PeftModel
from transformers import GenerationConfig
from transformers.utils import GENERATION_CONFIG_NAME

from upweight.data.tokenizing.codec import TextCodec
from upweight.models.storage.compatibility import (
    keep_rotary_keys,
    keep_sentencepiece_file,
    keep_unloaded_weights,
)
from upweight.models.storage.source import eos_ids


def save_model(model: Any, tokenizer: Any, folder: Path) -> None:
    """For a vision-language model, `tokenizer` is the processor that holds it."""
    save_weights(model, folder)
    tokenizer.save_pretrained(folder)
    keep_sentencepiece_file(getattr(tokenizer, "tokenizer", tokenizer), folder)


def save_policy(model: Any, codec: TextCodec, folder: Path) -> None:
    save_weights(model, folder)
    save_chat_setup(codec, model.generation_config, folder)


def save_weights(model: Any, folder: Path, state_dict: dict[str, Any] | None = None) -> None:
    """Also restores the weights and config keys that transformers dropped at loading."""
    save_as_loaded(model, folder, state_dict)
    if not isinstance(model, PeftModel):
        keep_unloaded_weights(model, folder)
        keep_rotary_keys(folder, model.name_or_path)


def save_as_loaded(model: Any, folder: Path, state_dict: dict[str, Any] | None = None) -> None:
    if isinstance(model, PeftModel):
        # Added tokens' rows are in the adapter; the rest of the embedding has not changed.
        embeddings = getattr(model, "saves_embeddings", False)
        model.save_pretrained(folder, save_embedding_layers=embeddings)
    elif model.can_generate():
        # transformers loads generation settings that it refuses to save, such as an unused top_p.
        generation, model.generation_config = model.generation_config, GenerationConfig()
        try:
            model.save_pretrained(folder, state_dict=state_dict)
        finally:
            model.generation_config = generation
        generation.to_json_file(folder / GENERATION_CONFIG_NAME)
    else:
        model.save_pretrained(folder, state_dict=state_dict)


def save_chat_setup(codec: TextCodec, generation: GenerationConfig, folder: Path) -> None:
    """The codec's tokenizer, chat template and stop ids, for use without upweight."""
    processor = tokenizer = copy.copy(codec.tokenizer)
    if codec.processor is not codec.tokenizer:
        processor = copy.copy(codec.processor)
        processor.tokenizer = tokenizer
    processor.chat_template = tokenizer.chat_template = _chat_template(codec)
    processor.save_pretrained(folder)
    keep_sentencepiece_file(tokenizer, folder)
    generation = copy.deepcopy(generation)
    generation.eos_token_id = list(dict.fromkeys([*eos_ids(generation), *sorted(codec.stop_ids)]))
    generation._from_model_config = False  # It no longer mirrors config.json.
    generation.to_json_file(folder / GENERATION_CONFIG_NAME)


def has_chat_setup(codec: TextCodec, generation: GenerationConfig) -> bool:
    """Whether the files that these came from already hold what `save_chat_setup` would add."""
    has_stop_ids = codec.stop_ids <= set(eos_ids(generation))
    return has_stop_ids and _chat_template(codec) == codec.tokenizer.chat_template


def _chat_template(codec: TextCodec) -> Any:
    """With all that upweight supplies written in: a BOS, and the arguments as defaults."""
    tokenizer, settings = codec.tokenizer, codec.settings
    template = settings.chat_template or tokenizer.chat_template
    prefix = "".join(
        f"{{% set {name} = {name} | default({value!r}) %}}"
        for name, value in settings.chat_template_kwargs.items()
        if name.isidentifier()
    )
    if isinstance(template, dict):
        return {name: prefix + one.removeprefix(prefix) for name, one in template.items()}
    if not template:
        return None
    adds_bos = tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
    if adds_bos and not codec.template.is_own:  # transformers adds none to a chat.
        writes_bos = "bos_token" in template or tokenizer.bos_token in template
        prefix += "" if writes_bos else "{{ bos_token }}"
    return prefix + template.removeprefix(prefix)
