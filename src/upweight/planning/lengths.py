"""How long the data is in tokens, and what the limits cut, without tokenizing all of it."""

import heapq
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from upweight.data.long_texts import bounded, in_batches
from upweight.data.records import Example
from upweight.data.tokenizing.codec import TextCodec
from upweight.runtime.terminal import counted, inflected

Lengths = tuple[Sequence[int], Sequence[int]]
"""Of prompts, and of answers."""

_TYPICAL, _LONGEST = 256, 16
_CHECKED_FOR_CUTS = 2000
_OUTLIER_TOKENS, _OUTLIER_FACTOR = 2048, 4
"""A text above both, the second as a multiple of the 99th percentile, does not set a limit."""

log = logging.getLogger(__name__)


def spread_over(examples: Sequence[Example], count: int = _TYPICAL) -> Sequence[Example]:
    """At most `count`, evenly spaced."""
    return examples[:: math.ceil(len(examples) / count) or 1]


def text_lengths(tokenizer: Any, texts: list[str]) -> list[int]:
    batches = in_batches((bounded(text, "start") for text in texts), len)
    return [len(ids) for some in batches for ids in tokenizer(some, verbose=False)["input_ids"]]


def needed_tokens(
    examples: Sequence[Example], measure: Callable[[Sequence[Example]], Lengths]
) -> tuple[int, int]:
    """For the longest prompt and the longest answer, outliers aside."""
    typical, longest = _without_images(spread_over(examples)), []
    if len(typical) < len(examples):
        longest = [*_longest(examples, _prompt_size), *_longest(examples, _answer_size)]
    prompt, answer = map(_needed, measure(typical), measure(longest))
    return prompt, answer


def cut_answer_warnings(codec: TextCodec, examples: Sequence[Example]) -> list[str]:
    """For --dry-run and the verdict."""
    limit, checked = codec.settings.completion_limit, spread_over(examples, _CHECKED_FOR_CUTS)
    is_all = len(checked) == len(examples)
    lengths = codec.lengths(_without_images(checked))[1]
    extremes = [] if is_all else codec.lengths(_longest(examples, _answer_size))[1]
    if (longest := max([0, *lengths, *extremes])) <= limit:
        return []
    cut = sum(length > limit for length in lengths)
    share = cut / max(len(lengths), 1)
    some = f"About {share:.0%} of the" if share >= 0.01 else "A few of the"
    exact = f"{cut:,} of the {counted(len(lengths), 'logged answer')}"
    which, are, them = exact if is_all else f"{some} logged answers", "are", "them"
    if is_all and cut == 1:
        are, them = "is", "it"
    return [
        f"{which} {are} cut off at {counted(limit, 'token')}, so the model never sees {them} end. "
        f"The longest has {longest:,}: raise --max-completion-tokens."
    ]


def warn_of_cut_prompts(codec: TextCodec, examples: Sequence[Example]) -> None:
    """Before generating."""
    asked = [replace(example, completions=()) for example in _without_images(examples)]
    limit = codec.settings.prompt_limit
    if cut := sum(length > limit for length in codec.lengths(asked)[0]):
        is_full = limit >= codec.prompt_room
        why = (
            "The model has no room for more."
            if is_full
            else "Raise --max-prompt-tokens to keep them."
        )
        log.warning(
            f"{cut:,} of {counted(len(examples), 'prompt')} {inflected(cut, 'is', 'are')} cut to "
            f"{counted(limit, 'token')}. {why}"
        )


def _needed(typical: Sequence[int], longest: Sequence[int]) -> int:
    usual = sorted(typical)[int(0.99 * (len(typical) - 1))] if typical else 0
    return min(max([0, *typical, *longest]), max(_OUTLIER_TOKENS, _OUTLIER_FACTOR * usual))


def _longest(examples: Sequence[Example], size: Callable[[Example], int]) -> list[Example]:
    return _without_images(heapq.nlargest(_LONGEST, examples, key=size))


def _prompt_size(example: Example) -> int:
    """In characters. Columns count, since a template may write them, as it does the tools."""
    if isinstance(example.prompt, str) and not example.columns:
        return len(example.prompt)
    return len(str((example.prompt, example.columns, [one.turns for one in example.completions])))


def _answer_size(example: Example) -> int:
    """In characters, of the longest thing that the assistant says."""
    sizes = [len(one.text) for one in example.completions]
    if not isinstance(example.prompt, str):
        turns = [*example.prompt, *(turn for one in example.completions for turn in one.turns)]
        sizes += (len(str(turn)) for turn in turns if turn["role"] == "assistant")
    return max(sizes, default=0)


def _without_images(examples: Sequence[Example]) -> list[Example]:
    """The limits count only text."""
    return [replace(example, images=()) if example.images else example for example in examples]
