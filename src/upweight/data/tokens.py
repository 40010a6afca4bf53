"""Text to token ids and back. Training and generation share this one way, so they agree."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from upweight.data.prompts import ChatTemplate, plain_text, wrap
from upweight.data.records import Example, Group
from upweight.errors import UserError
from upweight.settings.prompts import PromptSettings

_EXAMPLES_PER_CALL = 1024
_ANCHORS = ("\n", "a")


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
        self.settings = settings
        self.encoder_decoder = encoder_decoder
        self._eos = _end_of_text(tokenizer, stop_ids)
        self._chat: ChatTemplate | None = None
        self._answer_gap, self._end_of_turn = " ", self._eos
        if settings.chat_template or tokenizer.chat_template:
            self._chat = ChatTemplate(tokenizer, settings.chat_template)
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

    def prompt_text(self, example: Example) -> str:
        """The prompt as the model reads it, before any cut."""
        prompt = example.prompt
        if self.settings.prompt_template is not None:
            prompt = wrap(example, self.settings.prompt_template, self.tokenizer.decode(self._eos))
        if isinstance(prompt, str):
            if not self.settings.chat:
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
        """The token count of each prompt and of each completion, before any cut."""
        groups = self.uncut(examples)
        completions = [len(ids) for group in groups for ids in group.completions]
        return [len(group.prompt) for group in groups], completions

    def uncut(self, examples: Sequence[Example]) -> list[Group]:
        """The examples' groups, whatever their length."""
        groups = []
        for start in range(0, len(examples), _EXAMPLES_PER_CALL):
            batch = examples[start : start + _EXAMPLES_PER_CALL]
            answers = [(example, one.text) for example in batch for one in example.completions]
            completions = iter(self._completions(answers))
            for example, prompt in zip(batch, self._prompts(batch), strict=True):
                groups.append(Group(prompt, list(islice(completions, len(example.completions)))))
        return groups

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

    def _prompts(self, examples: Sequence[Example]) -> list[list[int]]:
        bos = self.tokenizer.bos_token_id
        texts = [self.prompt_text(example) for example in examples]
        prompts = []
        for example, ids in zip(examples, self._encode(texts), strict=True):
            # The tokenizer's own chat template writes BOS, if the model wants one.
            own_template = self._chat and not self.settings.chat_template
            if self.encoder_decoder or not (own_template and self._is_chat(example)):
                ids = self._prompt_frame.around(ids)
            prompts.append(ids or [self._eos if bos is None else bos])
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

    groups: list[Group]
    cut_prompts: int
    cut_completions: int


def tokenize(codec: TextCodec, examples: Sequence[Example]) -> Tokenized:
    groups, limits = codec.uncut(examples), codec.settings
    return Tokenized(
        [codec.cut(group) for group in groups],
        sum(len(group.prompt) > limits.max_prompt_tokens for group in groups),
        sum(len(ids) > limits.max_completion_tokens for g in groups for ids in g.completions),
    )
