"""Text to token ids and back. Training and generation share this one way, so they agree."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from upweight.data.records import Example, Group, Picture, Prompt
from upweight.data.tokenizing.compact import GroupStore
from upweight.data.tokenizing.prompts import ChatTemplate, plain_text, wrap
from upweight.errors import UserError
from upweight.settings.prompts import PromptSettings

_EXAMPLES_PER_CALL = 1024
_ANCHORS = ("\n", "a")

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
    ) -> None:
        self.tokenizer = tokenizer
        self.processor = tokenizer
        """What is saved with the model."""
        self.pictures: dict[int, Picture] = {}
        """The images that it has met, by their ids. A text model's codec meets none."""
        self.settings = settings
        self.encoder_decoder = encoder_decoder
        self._eos = _end_of_text(tokenizer, stop_ids)
        self._start = self._eos if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        self._has_warned = False
        self._chat: ChatTemplate | None = None
        self._answer_gap, self._end_of_turn = " ", self._eos
        if settings.chat_template or tokenizer.chat_template:
            self._chat = self._template()
            self._answer_gap, after_answer = self._chat.around_answer()
            self._end_of_turn = self._closing_token(after_answer)
        self.stop_ids = frozenset({*stop_ids, self._eos, self._end_of_turn})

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
        if isinstance(prompt, str):
            if not self._is_chat(example):
                return prompt
            prompt = [{"role": "user", "content": prompt}]
        return self._chat.render(prompt, example.columns) if self._chat else plain_text(prompt)

    def prompt_ids(self, example: Example) -> list[int]:
        return self._cut_prompt(self._prompts([example])[0])

    def completion_ids(self, example: Example, text: str) -> list[int]:
        return self._completions([(example, text)])[0][: self.settings.max_completion_tokens]

    def group(self, example: Example) -> Group:
        return self.cut(self.uncut([example])[0])

    def decode(self, ids: Sequence[int]) -> str:
        """An answer's text. A decoder's answer keeps its leading space, to follow its prompt."""
        # Sentencepiece drops the space that starts a text, so decode after a word.
        context = [] if self.encoder_decoder else self._word
        shown = [token for token in map(int, ids) if token not in self._hidden]
        whole, start = (
            self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
            for tokens in (context + shown, context)
        )
        return whole.removeprefix(start)

    def lengths(self, examples: Sequence[Example]) -> tuple[list[int], list[int]]:
        """The token count of each prompt's text and of each completion, before any cut."""
        prompts: list[int] = []
        completions: list[int] = []
        for group in _in_batches(self, examples):
            prompts.append(sum(token >= 0 for token in group.prompt))
            completions += map(len, group.completions)
        return prompts, completions

    def uncut(self, examples: Sequence[Example]) -> list[Group]:
        """The examples' groups, whatever their length."""
        answers = [(example, one.text) for example in examples for one in example.completions]
        completions = iter(self._completions(answers))
        return [
            Group(prompt, list(islice(completions, len(example.completions))))
            for example, prompt in zip(examples, self._prompts(examples), strict=True)
        ]

    def cut(self, group: Group) -> Group:
        """Apply the length limits. An answer that is cut did not end, so it has no end token."""
        limit = self.settings.max_completion_tokens
        return Group(self._cut_prompt(list(group.prompt)), [c[:limit] for c in group.completions])

    def _cut_prompt(self, ids: list[int]) -> list[int]:
        limit = self.settings.max_prompt_tokens
        if len(ids) <= limit:
            return ids
        opening = self._prompt_frame.opening or [self.tokenizer.bos_token_id]
        kept = len(opening) if ids[: len(opening)] == opening and len(opening) < limit else 0
        return ids[:kept] + ids[kept - limit :]

    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self.settings.chat_template)

    def _prompt(self, example: Example) -> Prompt:
        if self.settings.prompt_template is None:
            return example.prompt
        return wrap(example, self.settings.prompt_template, self.tokenizer.decode(self._eos))

    def _prompts(self, examples: Sequence[Example]) -> list[list[int]]:
        self.meet(examples)
        texts = [self.prompt_text(example) for example in examples]
        prompts = []
        for example, ids in zip(examples, self._encode(texts), strict=True):
            # The tokenizer's own chat template writes BOS, if the model wants one.
            own_template = self._chat and not self.settings.chat_template
            if self.encoder_decoder or not (own_template and self._is_chat(example)):
                ids = self._prompt_frame.around(ids)
            prompts.append(ids or [self._start])
        return prompts

    def _completions(self, answers: Sequence[tuple[Example, str]]) -> list[list[int]]:
        if self.encoder_decoder:
            targets = self._encode([text for _, text in answers], "text_target")
            return [self._target_frame.around(self._without_end(ids)) for ids in targets]
        bodies = self._encode_mid_text([self._spaced(*answer) for answer in answers])
        ends = [
            self._end_of_turn if self._is_chat(example) else self._eos for example, _ in answers
        ]
        return [[*self._without_end(ids), end] for ids, end in zip(bodies, ends, strict=True)]

    def _is_chat(self, example: Example) -> bool:
        return self.settings.chat or not isinstance(example.prompt, str)

    def _spaced(self, example: Example, text: str) -> str:
        needs_gap = self._is_chat(example) and text[:1].strip()
        return self._answer_gap + text if needs_gap else text

    def _without_end(self, ids: list[int]) -> list[int]:
        while ids and ids[-1] in (self._eos, self._end_of_turn):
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

    def _encode(self, texts: list[str], side: str = "text") -> list[list[int]]:
        if not texts:
            return []
        return self.tokenizer(**{side: texts}, add_special_tokens=False, verbose=False)["input_ids"]

    def _frame(self, side: str) -> _Frame:
        """What the tokenizer adds to a source or a target text."""
        [bare], framed = self._encode(["a"], side), self.tokenizer(**{side: "a"})["input_ids"]
        start = framed.index(bare[0]) if bare else len(framed)
        return _Frame(framed[:start], framed[start + len(bare) :])

    def _closing_token(self, after_answer: str) -> int:
        """The control token that a chat template puts after an answer, or else EOS."""
        [ids] = self._encode([after_answer.lstrip()])
        controls = self.tokenizer.added_tokens_decoder.keys() - {self.tokenizer.unk_token_id}
        # Sentencepiece may put a space first.
        first = next((token for token in ids if self.tokenizer.decode(token).strip()), None)
        return first if first is not None and first in controls else self._eos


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
    store, limit = GroupStore(), codec.settings.max_completion_tokens
    cut_prompts = cut_completions = 0
    for group in _in_batches(codec, examples):
        store.add(kept := codec.cut(group))
        cut_prompts += len(kept.prompt) < len(group.prompt)
        cut_completions += sum(len(ids) > limit for ids in group.completions)
    return Tokenized(store.groups, cut_prompts, cut_completions)


def _in_batches(codec: TextCodec, examples: Sequence[Example]) -> Iterator[Group]:
    for start in range(0, len(examples), _EXAMPLES_PER_CALL):
        yield from codec.uncut(examples[start : start + _EXAMPLES_PER_CALL])
