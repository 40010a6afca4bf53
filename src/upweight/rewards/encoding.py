"""From text to a classifier's logits. Training and scoring both go through here."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from upweight.data.long_texts import Keep, bounded
from upweight.data.messages import is_schema_list, message_text
from upweight.data.records import Answer, as_messages
from upweight.data.template_columns import template_inputs
from upweight.data.tokenizing.controls import Controls
from upweight.data.tokenizing.template import ChatTemplate
from upweight.rewards.texts import joined, render, without_separators
from upweight.settings.prompts import PromptSettings

Encoded = dict[str, list[int]]
"""input_ids, and token_type_ids where the model uses them."""

_INPUTS = ("input_ids", "token_type_ids")


def stored_templates(config: PreTrainedConfig) -> Sequence[str]:
    """Those that a `reward_model` run trained the model to read."""
    return getattr(config, "reward_templates", ())


def encode_answer(
    tokenizer: PreTrainedTokenizerBase,
    answer: Answer,
    max_tokens: int,
    templates: Sequence[str] = (),
) -> Encoded:
    """One template's text, a pair of two, or else the prompt and the answer."""
    match [render(template, answer, turn_end(tokenizer)) for template in templates]:
        case [text]:
            return encode_text(tokenizer, text, max_tokens)
        case [first, second]:
            return encode_pair(tokenizer, first, second, max_tokens)
    if not tokenizer.chat_template:
        return encode_text(tokenizer, joined(answer), max_tokens)
    reply = {"role": "assistant", "content": without_separators(answer.text)}
    turns: list[Any] = [*as_messages(answer.prompt), reply]
    if "tool_calls" not in str(tokenizer.chat_template):  # It would write a call as an empty turn.
        turns = [{**turn, "content": message_text(turn)} for turn in turns]
    # Without a context, a column named tools is ordinary data.
    tools = template_inputs(answer.columns, answer.prompt).get("tools") if answer.context else None
    turns = [_controls(tokenizer).escaped(turn, gap=" ") for turn in turns]
    chat = tokenizer.apply_chat_template(
        turns, tools=tools if is_schema_list(tools) else None, tokenize=False
    )
    return encode_text(tokenizer, chat, max_tokens, add_special_tokens=False)


@lru_cache(maxsize=8)
def _controls(tokenizer: PreTrainedTokenizerBase) -> Controls:
    return ChatTemplate(tokenizer, PromptSettings()).controls


def encode_text(
    tokenizer: PreTrainedTokenizerBase,
    text: str,
    max_tokens: int,
    *,
    keep: Keep = "end",
    add_special_tokens: bool = True,
) -> Encoded:
    """A long text is cut to one of its ends, and keeps the special tokens around it."""
    full = tokenizer(
        bounded(text, keep),
        add_special_tokens=add_special_tokens,
        return_special_tokens_mask=True,
        verbose=False,
    )
    ids = full["input_ids"]
    if not ids:  # A model needs one token, even to score an empty answer.
        stand_in = tokenizer.eos_token_id or 0
        return {key: [stand_in if key == "input_ids" else 0] for key in _INPUTS if key in full}
    special = full["special_tokens_mask"]
    if keep == "end":
        start = int(ids[0] == tokenizer.bos_token_id or special[0])
    else:
        start = max_tokens - special[-1]
    end = start + max(0, len(ids) - max_tokens)
    return {key: full[key][:start] + full[key][end:] for key in _INPUTS if key in full}


def encode_pair(
    tokenizer: PreTrainedTokenizerBase, first: str, second: str, max_tokens: int
) -> Encoded:
    """The first text, usually a document, is truncated before the second is."""
    first, second = bounded(first, "start"), bounded(second, "start")
    room = max_tokens - tokenizer.num_special_tokens_to_add(pair=True)
    fits = len(tokenizer.encode(second, add_special_tokens=False, verbose=False)) < room
    # As a batch of one, because a lone empty second text would be taken for no pair at all.
    pair = tokenizer(
        [first], [second], truncation="only_first" if fits else True, max_length=max_tokens
    )
    encoded = {key: pair[key][0] for key in _INPUTS if key in pair}
    return encoded if encoded["input_ids"] else encode_text(tokenizer, "", max_tokens)


def turn_end(tokenizer: PreTrainedTokenizerBase) -> str:
    """What {eos} stands for in a template."""
    return tokenizer.eos_token or tokenizer.sep_token or "\n"


def pad(
    encoded: Sequence[Mapping[str, list[int]]], pad_id: int, device: torch.device
) -> dict[str, Tensor]:
    """Model inputs, padded on the right. The mask comes from lengths, never from token values."""
    rows = [{**row, "attention_mask": [1] * len(row["input_ids"])} for row in encoded]
    return {
        key: pad_sequence(
            [torch.tensor(row[key]) for row in rows], True, pad_id if key == "input_ids" else 0
        ).to(device)
        for key in rows[0]
    }


def classifier_logits(model: PreTrainedModel, encoded: Sequence[Encoded]) -> Tensor:
    """[batch, labels] in fp32, differentiable. A causal model is read at its last real token."""
    if _reads_at_eos(model):
        encoded = [_with_eos(model, row["input_ids"]) for row in encoded]
        # These heads refuse a batch whose rows differ in their number of EOS tokens.
        eos_counts = {row["input_ids"].count(model.config.eos_token_id) for row in encoded}
        if len(eos_counts) > 1:
            return torch.cat([classifier_logits(model, [row]) for row in encoded])
    with _unambiguous_padding(model, encoded) as pad_id:
        return model(**pad(encoded, pad_id, model.device)).logits.float()


def _reads_at_eos(model: PreTrainedModel) -> bool:
    """Whether the head pools at the EOS token, as T5's and BART's do."""
    return model.config.is_encoder_decoder and hasattr(model, "classification_head")


def _with_eos(model: PreTrainedModel, ids: list[int]) -> Encoded:
    """Append EOS if the row has none. A full row drops its first token to make room."""
    if model.config.eos_token_id not in ids:
        ids = [*ids, model.config.eos_token_id]
        ids = ids[-getattr(model.config, "max_position_embeddings", len(ids)) :]
    return {"input_ids": ids}


@contextmanager
def _unambiguous_padding(model: PreTrainedModel, encoded: Sequence[Encoded]) -> Iterator[int]:
    """Declare a pad id with which no row ends.

    transformers reads a causal classifier at the last token that differs from the pad id. That
    skips a real EOS where pad equals EOS, and fails where no pad is set.
    """
    config = model.config.get_text_config()
    declared = getattr(config, "pad_token_id", None)
    taken = {row["input_ids"][-1] for row in encoded}
    if _reads_at_eos(model):  # It would count the padding among a row's EOS tokens.
        taken.add(model.config.eos_token_id)
    usable = declared is not None and declared >= 0 and declared not in taken
    config.pad_token_id = declared if usable else next(i for i in count() if i not in taken)
    try:
        yield config.pad_token_id
    finally:
        config.pad_token_id = declared
