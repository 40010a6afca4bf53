"""Text to token ids and back. Training and generation share this one way, so they agree."""

import logging
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from itertools import chain, compress, islice
from operator import not_
from typing import Any, NamedTuple

from upweight.data.long_texts import MAX_TEXT_CHARS, Keep, bounded, in_batches
from upweight.data.messages import is_schema_list
from upweight.data.prompt_templates import wrap
from upweight.data.records import Example, Group, Message, Picture, Prompt, as_messages
from upweight.data.template_columns import TEMPLATE_COLUMNS, template_inputs
from upweight.data.tokenizing.chat_groups import ChatEncoder, Encoded
from upweight.data.tokenizing.compact import GroupStore
from upweight.data.tokenizing.controls import BREAK
from upweight.data.tokenizing.template import ChatTemplate
from upweight.data.tokenizing.turns import TurnWriter
from upweight.errors import UserError
from upweight.settings.prompts import PromptSettings

_EXAMPLES_PER_CALL = 1024
_ANCHORS = ("\n", "a")
_LAST_TAG = re.compile(r"(<[^<>]+>|\[[^][]+\])\Z")
_LONGEST_TAG = 64
_TEMPLATE_CHARS = 100_000
"""Room for what a template adds to a text of `MAX_TEXT_CHARS`."""

log = logging.getLogger(__name__)


class _Frame(NamedTuple):
    """The special tokens that open and close a sequence."""

    opening: list[int]
    closing: list[int]

    def around(self, ids: list[int]) -> list[int]:
        """Add the tokens, unless the text already spelt them out."""
        if ids[: len(self.opening)] != self.opening:
            ids = self.opening + ids
        return ids if ids[-len(self.closing) :] == self.closing else ids + self.closing


class TextCodec:
    """One model's way from examples to ids, and from its answers' ids to text."""

    def __init__(
        self,
        tokenizer: Any,
        settings: PromptSettings,
        *,
        encoder_decoder: bool,
        stop_ids: Sequence[int] = (),
        context: int | None = None,
    ) -> None:
        """`context` is the number of positions that the model takes, if it has a limit."""
        self.answer_room = 0 if encoder_decoder else settings.completion_limit
        self.prompt_room = context - self.answer_room if context else sys.maxsize
        self.tokenizer = tokenizer
        self.processor = tokenizer
        """What is saved with the model."""
        self.pictures: dict[int, Picture] = {}
        """The images seen so far, by their ids. Always empty for a text model."""
        self.settings = settings
        self.encoder_decoder = encoder_decoder
        self._eos = _end_of_text(tokenizer, stop_ids)
        self._start = self._eos if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        self._has_warned = False
        self._added = set(tokenizer.get_added_vocab())
        self.template = self._template()
        declared = {*stop_ids, self._eos}
        self.template.stop_ids = declared
        writer = TurnWriter(self.template, tokenizer, declared, self._eos, encoder_decoder)
        self.turn_writer, self._chats = writer, ChatEncoder(self, self.template, writer)
        self.end_of_turn = writer.end_of_turn
        self.stop_ids = frozenset({*declared, self.end_of_turn})
        self.is_instruction_tuned = self.template.is_own and self.end_of_turn in declared
        """A base model may ship a chat template too, but does not stop where that ends a turn."""

        source = self._frame("text")
        target = self._frame("text_target") if encoder_decoder else _Frame([], [])
        # A decoder's prompt runs on into the answer, so nothing may close it.
        self._prompt_frame = source if encoder_decoder else _Frame(source.opening, [])
        self._target_frame = _Frame(target.opening, target.closing or [self._eos])
        self._hidden = {*self.stop_ids, *target.opening, *target.closing}
        self._hidden |= {tokenizer.bos_token_id, tokenizer.pad_token_id}
        [self._word] = self._encode(["a"])

    def meet(self, examples: Sequence[Example]) -> None:
        """Take note of the examples' images, which tokenizing also does."""
        if not self._has_warned and any(example.images for example in examples):
            self._has_warned = True
            log.warning(
                "%s cannot see images, so it reads only the text. A vision-language model sees "
                "them, and so does a T5 with --image-features.",
                self.tokenizer.name_or_path or "This model",
            )

    def prompt_text(self, example: Example) -> str:
        """The prompt as the model reads it, before any cut."""
        prompt = self._prompt(example)
        if isinstance(prompt, str) and not self.is_chat(example):
            return prompt
        variables = self.template.variables(example.columns, prompt)
        return self.template.render(as_messages(prompt), variables, prompt=True)

    def prompt_ids(self, example: Example) -> list[int]:
        return list(self.group(Example(example.prompt, (), example.columns, example.images)).prompt)

    def other_prompt_ids(self, examples: Sequence[Example]) -> list[Sequence[int]]:
        """For prompts of another job than the run's: uncut, and without --prompt-template."""
        plain = copy(self)  # Another thread may be encoding the run's own prompts.
        plain.settings = self.settings.model_copy(update={"prompt_template": None})
        plain._chats = ChatEncoder(plain, self.template, self.turn_writer)
        return [one.prompt for one in plain.uncut([replace(e, completions=()) for e in examples])]

    def completion_ids(self, example: Example, text: str) -> list[int]:
        """An answer's ids as plain text, with nothing that a chat template would add to it."""
        return self._completions([(example, text)])[0][: self.settings.completion_limit]

    def group(self, example: Example) -> Group:
        return self.encode([example])[0].group

    def uncut(self, examples: Sequence[Example]) -> list[Group]:
        """The examples' groups, whatever their length."""
        return [one.group for one in self.encode(examples, cut=False)]

    def encode(
        self, examples: Sequence[Example], cut: bool = True, roughly: bool = False
    ) -> list[Encoded]:
        """With `cut`, within the length limits. An answer that is cut has no end token.

        With `roughly`, only the lengths are right.
        """
        self.meet(examples)
        if not any(are_chats := list(map(self.is_chat, examples))):
            return self._encode_plain(examples, cut)
        chats = iter(self._chats.encode([*compress(examples, are_chats)], cut, roughly))
        plain = iter(self._encode_plain([*compress(examples, map(not_, are_chats))], cut))
        return [next(chats if is_chat else plain) for is_chat in are_chats]

    def is_chat(self, example: Example) -> bool:
        """Whether the example goes through the chat template."""
        if self.settings.chat or not isinstance(example.prompt, str):
            return True
        if TEMPLATE_COLUMNS.isdisjoint(example.columns):
            return False
        return is_schema_list(template_inputs(example.columns, self._prompt(example)).get("tools"))

    def decode(self, ids: Sequence[int]) -> str:
        """An answer's text. A decoder's answer keeps its leading space, to follow its prompt."""
        # Sentencepiece drops the space that starts a text, so decode after a word.
        context = [] if self.encoder_decoder else self._word
        shown = [token for token in map(int, ids) if token >= 0 and token not in self._hidden]
        whole, start = (
            self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
            for tokens in (context + shown, context)
        )
        return whole.removeprefix(start)

    def lengths(self, examples: Sequence[Example]) -> tuple[list[int], list[int]]:
        """Each prompt's token count and each answer's, as the limits measure them, uncut."""
        prompts: list[int] = []
        completions: list[int] = []
        for one in _in_batches(self, examples, cut=False):
            prompts.append(one.prompt_length)
            completions += one.completion_lengths
        return prompts, completions

    def messages(self, example: Example, answer: Sequence[Message] = ()) -> list[Message]:
        """The prompt's turns as the chat template is to get them, and then the answer's."""
        return [*as_messages(self._prompt(example)), *answer]

    def encode_prompts(self, examples: Sequence[Example], texts: list[str]) -> list[list[int]]:
        prompts = []
        for example, ids in zip(examples, self._encode(texts, keep="end"), strict=True):
            # The tokenizer's own chat template writes BOS, if the model wants one.
            if self.encoder_decoder or not (self.template.is_own and self.is_chat(example)):
                ids = self._prompt_frame.around(ids)
            prompts.append(ids or [self._start])
        return prompts

    def encode_after(self, before: Sequence[str], texts: list[str]) -> list[list[int]]:
        """Tokenize each text as the continuation of one in `before`, whose ids stay fixed."""
        if self.encoder_decoder:
            return self._targets(texts)
        # Some tokenizers add a space after a control token, and some swallow one.
        by_anchor: dict[str, list[int]] = defaultdict(list)
        for place, text in enumerate(before):
            tag = _LAST_TAG.search(text[-_LONGEST_TAG:])
            by_anchor[tag[0] if tag and tag[0] in self._added else ""].append(place)
        found: dict[int, list[int]] = {}
        for anchor, places in by_anchor.items():
            anchors = (anchor, *_ANCHORS) if anchor else _ANCHORS
            encoded = self._encode_mid_text([texts[place] for place in places], anchors)
            found.update(zip(places, encoded, strict=True))
        return [found[place] for place in range(len(texts))]

    def cut_prompt(self, ids: list[int]) -> list[int]:
        """Plain text loses its beginning, but not its BOS."""
        limit = self.settings.prompt_limit
        if len(ids) <= limit:
            return ids
        opening = self._prompt_frame.opening or [self.tokenizer.bos_token_id]
        kept = len(opening) if ids[: len(opening)] == opening and len(opening) < limit else 0
        return ids[:kept] + ids[kept - limit :]

    def can_continue(self, between: str) -> bool:
        """Whether this text can stand between two trained turns of one sequence."""
        return not self.encoder_decoder

    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self.settings)

    def _prompt(self, example: Example) -> Prompt:
        if self.settings.prompt_template is None:
            return example.prompt
        return wrap(example, self.settings.prompt_template, self.tokenizer.decode(self._eos))

    def _encode_plain(self, examples: Sequence[Example], cut: bool) -> list[Encoded]:
        prompts = self.encode_prompts(examples, [self.prompt_text(one) for one in examples])
        answers = [(example, one.text) for example in examples for one in example.completions]
        completions, limit = iter(self._completions(answers)), self.settings.completion_limit
        encoded = []
        for example, prompt in zip(examples, prompts, strict=True):
            own = list(islice(completions, len(example.completions)))
            group = Group(prompt, own)
            if cut:
                group = Group(self.cut_prompt(prompt), [ids[:limit] for ids in own])
            length = sum(token >= 0 for token in prompt) if example.images else len(prompt)
            encoded.append(
                Encoded(group, length, [*map(len, own)], len(group.prompt) < len(prompt))
            )
        return encoded

    def _completions(self, answers: Sequence[tuple[Example, str]]) -> list[list[int]]:
        if self.encoder_decoder:
            return self._targets([text for _, text in answers])
        bodies = self._encode_mid_text([text for _, text in answers])
        ends = [self.end_of_turn if self.is_chat(example) else self._eos for example, _ in answers]
        return [[*self._without_end(ids), end] for ids, end in zip(bodies, ends, strict=True)]

    def _targets(self, texts: list[str]) -> list[list[int]]:
        targets = self._encode(texts, "text_target")
        return [self._target_frame.around(self._without_end(ids)) for ids in targets]

    def _without_end(self, ids: list[int]) -> list[int]:
        while ids and ids[-1] in (self._eos, self.end_of_turn):
            ids = ids[:-1]
        return ids

    def _encode_mid_text(
        self, texts: list[str], anchors: Sequence[str] = _ANCHORS
    ) -> list[list[int]]:
        """Encode after an anchor, because sentencepiece adds a space to the start of a text."""
        if not anchors:
            return self._encode(texts)
        anchor, *joined = self._encode([anchors[0] + text for text in ["", *texts]])
        return [
            ids[len(anchor) :]
            if ids[: len(anchor)] == anchor
            else self._encode_mid_text([text], anchors[1:])[0]  # It merged with this anchor.
            for text, ids in zip(texts, joined, strict=True)
        ]

    def _encode(
        self, texts: list[str], side: str = "text", keep: Keep = "start"
    ) -> list[list[int]]:
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        cut = [bounded(text, keep, _TEMPLATE_CHARS).split(BREAK) for text in texts]
        encoded = [
            ids
            for some in in_batches([pieces[0] for pieces in cut], len)
            for ids in self.tokenizer(**{side: some}, **options)["input_ids"]
        ]
        for ids, pieces in zip(encoded, cut, strict=True):
            if len(pieces) > 1:
                ids += chain.from_iterable(self._encode_mid_text(pieces[1:]))
        return encoded

    def _frame(self, side: str) -> _Frame:
        """What the tokenizer adds to a source or a target text."""
        [bare], framed = self._encode(["a"], side), self.tokenizer(**{side: "a"})["input_ids"]
        start = framed.index(bare[0]) if bare else len(framed)
        return _Frame(framed[:start], framed[start + len(bare) :])


def _end_of_text(tokenizer: Any, stop_ids: Sequence[int]) -> int:
    for token in (tokenizer.eos_token_id, *stop_ids, tokenizer.sep_token_id):
        if token is not None:
            return token
    raise UserError(
        "The tokenizer has no end-of-text token, so no answer could end. "
        "Give a --tokenizer whose eos_token is set."
    )


@dataclass(frozen=True, slots=True)
class Tokenized:
    """A group per example, with a completion per completion, and how many were cut."""

    groups: Sequence[Group]
    cut_prompts: int
    cut_completions: int


def tokenize(codec: TextCodec, examples: Sequence[Example]) -> Tokenized:
    store, limit = GroupStore(), codec.settings.completion_limit
    cut_prompts = cut_completions = 0
    for one in _in_batches(codec, examples, cut=True):
        store.add(one.group)
        cut_prompts += one.is_prompt_cut
        cut_completions += sum(length > limit for length in one.completion_lengths)
    return Tokenized(store.groups, cut_prompts, cut_completions)


def _in_batches(codec: TextCodec, examples: Sequence[Example], cut: bool) -> Iterator[Encoded]:
    for some in in_batches(examples, _characters):
        yield from codec.encode(some, cut, roughly=not cut)


def _characters(example: Example) -> int:
    """An example's size for batching. A fixed overhead limits the examples in a batch."""
    turns = [*as_messages(example.prompt), *(t for one in example.completions for t in one.turns)]
    texts = [*(turn["content"] for turn in turns), *(one.text for one in example.completions)]
    return MAX_TEXT_CHARS // _EXAMPLES_PER_CALL + sum(map(len, texts))
