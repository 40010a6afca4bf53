"""The prompt settings that were left unset, from the data and the model."""

import logging
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import date
from typing import Any, TypeVar

from upweight.data.prompt_templates import plain_text
from upweight.data.records import Example, system_prompt_of
from upweight.data.tokenizing.codec import TextCodec
from upweight.models.build import build_codec
from upweight.models.storage.source import ModelSource
from upweight.planning.lengths import Lengths, needed_tokens, spread_over, text_lengths
from upweight.runtime.processes import on_first
from upweight.settings.decoding import SamplingSettings
from upweight.settings.prompts import USUAL_COMPLETION_TOKENS, USUAL_PROMPT_TOKENS, PromptSettings
from upweight.settings.stored import stored_settings

Chosen = TypeVar("Chosen", bound=PromptSettings)

# Room for an answer that the model is yet to write.
_TEXT_TOKENS, _CHAT_TOKENS, _THINKING_TOKENS = 256, 512, 2048
_HEADROOM, _STEP = 1.1, 64
_OBSERVATION_TOKENS = 2048
"""Room in a prompt for what an environment's `reset` returns, which the data does not show."""
_OPEN_CONTEXT = 8192
"""Stands for the context of a model that states none, such as a T5."""

log = logging.getLogger(__name__)


def with_prompt_defaults(
    settings: Chosen,
    source: ModelSource,
    examples: Sequence[Example],
    *,
    samples: bool,
) -> Chosen:
    """With `chat`, both length limits and any date settled.

    `samples` says that the model writes answers of its own.
    """
    fitted = _fitted(settings, source, examples, samples)
    is_open = isinstance(settings, SamplingSettings) and not settings.max_prompt_tokens
    return filling_context(fitted, source) if is_open else fitted


def filling_context(settings: Chosen, source: ModelSource) -> Chosen:
    """With a prompt limit of all the positions that the answer leaves."""
    answer = settings.completion_limit if not source.config.is_encoder_decoder else 0
    room = source.context - answer if source.context else _OPEN_CONTEXT
    return settings.model_copy(update={"max_prompt_tokens": max(room, settings.prompt_limit)})


def _fitted(
    settings: Chosen, source: ModelSource, examples: Sequence[Example], samples: bool
) -> Chosen:
    with _without_template_warnings():
        codec = _codec(source, settings)
        if settings.chat is None:
            settings = settings.model_copy(update={"chat": _is_chat(codec, examples)})
            codec = _codec(source, settings) if settings.chat else codec
        if codec.template.writes_date and not settings.chat_template_date:
            settings = settings.model_copy(update={"chat_template_date": on_first(date.today)})

        def measure(some: Sequence[Example]) -> Lengths:
            if not samples:
                return codec.lengths(some)
            # The data's answers only hint at the model's, and the template may refuse them.
            prompts, _ = codec.lengths([replace(example, completions=()) for example in some])
            answers = [one.text for example in some for one in example.completions]
            return prompts, text_lengths(source.tokenizer, answers)

        if settings.max_prompt_tokens and settings.max_completion_tokens:
            return settings
        room = _sampling_room(codec, examples) if samples else USUAL_COMPLETION_TOKENS
        prompts, answers = needed_tokens(examples, measure)
        settings = _with_stored_limit(settings, source, 0 if samples else answers)
        return _with_limits(settings, source, prompts, answers, room)


def with_scorer_limits(
    settings: Chosen, source: ModelSource, examples: Sequence[Example]
) -> Chosen:
    """A reward model reads a prompt and its answer as one text, within the sum of the limits."""

    def measure(some: Sequence[Example]) -> Lengths:
        answers = [answer for example in some for answer in example.answers]
        prompts = text_lengths(source.tokenizer, [plain_text(one.prompt) for one in answers])
        return prompts, text_lengths(source.tokenizer, [one.text for one in answers])

    needed = needed_tokens(examples, measure)
    return _with_limits(settings, source, *needed, USUAL_COMPLETION_TOKENS)


def are_chats(examples: Sequence[Example]) -> bool:
    return not any(isinstance(example.prompt, str) for example in examples)


def as_trained(settings: Chosen, train: Sequence[Example]) -> Chosen:
    """The settings to ask the model with: one that was trained on chats is asked as a chat."""
    return settings.model_copy(update={"chat": True}) if are_chats(train) else settings


def usual_system_prompt(train: Sequence[Example]) -> str | None:
    """The one that more than half of the prompts begin with."""
    counts = Counter(filter(None, map(system_prompt_of, train)))
    return next((text for text, count in counts.items() if 2 * count > len(train)), None)


def _with_stored_limit(settings: Chosen, source: ModelSource, needed: int) -> Chosen:
    """Further training keeps the model's limit on answers, if that leaves `needed` tokens whole."""
    key = "max_completion_tokens"
    limit = stored_settings(source.adapter or source.base).get(key)
    is_open = key not in settings.model_fields_set and not isinstance(settings, SamplingSettings)
    fits = is_open and limit and needed <= limit
    return settings.model_copy(update={key: limit}) if fits else settings


def _with_limits(
    settings: Chosen, source: ModelSource, prompts: int, answers: int, room: int
) -> Chosen:
    """What the data needs, and some to spare. Where positions are few, the spare goes first."""

    def roomy(tokens: int) -> int:
        return _STEP * math.ceil(_HEADROOM * tokens / _STEP)

    prompt = settings.max_prompt_tokens or max(roomy(prompts), USUAL_PROMPT_TOKENS)
    if getattr(settings, "environment", None) and not settings.max_prompt_tokens:
        spare = source.context // 2 - prompt if source.context else _OBSERVATION_TOKENS
        prompt += min(max(spare, 0), _OBSERVATION_TOKENS)
    answer = settings.max_completion_tokens or max(roomy(answers), room)
    if source.context and not source.config.is_encoder_decoder:
        if not settings.max_prompt_tokens and answer > USUAL_COMPLETION_TOKENS:
            prompt = min(prompt, max(prompts, source.context - answer, source.context // 4))
        if not settings.max_completion_tokens:
            answer = min(answer, max(answers, source.context - prompt, USUAL_COMPLETION_TOKENS))
    return settings.model_copy(
        update={"max_prompt_tokens": prompt, "max_completion_tokens": answer}
    )


def _codec(source: ModelSource, settings: PromptSettings) -> TextCodec:
    """Only for measuring, so its limits are ones that any model takes without remark."""
    least: dict[str, Any] = {"max_prompt_tokens": 1, "max_completion_tokens": 1}
    return build_codec(None, source, settings.model_copy(update=least))


@contextmanager
def _without_template_warnings() -> Iterator[None]:
    """The codec that does the real work gives them."""
    logger = logging.getLogger("upweight.data.tokenizing")
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(logging.NOTSET)


def _is_chat(codec: TextCodec, examples: Sequence[Example]) -> bool:
    if not codec.is_instruction_tuned or codec.encoder_decoder or all(map(codec.is_chat, examples)):
        return False
    if not any(example.prompt for example in examples):
        return False  # Plain text, to be modelled whole.
    end = codec.tokenizer.decode(codec.end_of_turn)
    plain = (example for example in spread_over(examples) if not codec.is_chat(example))
    if any(end in codec.prompt_text(example) for example in plain):
        return False  # They have been laid out as chats already.
    log.info("Prompts go through the model's chat template. --no-chat sends them as they are.")
    return True


def _sampling_room(codec: TextCodec, examples: Sequence[Example]) -> int:
    chats = list(filter(codec.is_chat, spread_over(examples)))
    if not chats:
        return _TEXT_TOKENS
    thinks = any(codec.template.thinks(example.columns) for example in spread_over(chats, 8))
    return _THINKING_TOKENS if thinks else _CHAT_TOKENS
