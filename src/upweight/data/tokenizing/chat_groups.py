"""Conversations as groups: which turns are trained, and in how many sequences."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, Protocol

from upweight.data.long_texts import MAX_TEXT_CHARS
from upweight.data.messages import trainable
from upweight.data.records import Completion, Example, Group, Message
from upweight.data.tokenizing.shortening import barest, shortened
from upweight.data.tokenizing.template import ChatTemplate, Messages, Variables
from upweight.data.tokenizing.turns import TurnWriter
from upweight.data.tokenizing.writing import FEW_TURNS, ConversationWriter
from upweight.errors import UserError
from upweight.runtime.terminal import counted
from upweight.settings.prompts import PromptSettings


class Encoded(NamedTuple):
    """An example's group, and how its texts compare with the length limits."""

    group: Group
    prompt_length: int
    """Tokens in the longest context of a trained turn. With `cut`, it may be shortened."""
    completion_lengths: Sequence[int]
    """Tokens in each answer's longest turn, before any cut."""
    is_prompt_cut: bool = False


class Encoder(Protocol):
    """What differs between the codecs of text, encoder-decoder and vision models."""

    settings: PromptSettings
    tokenizer: Any
    prompt_room: int

    def messages(self, example: Example, answer: Sequence[Message] = ()) -> list[Message]: ...

    def encode_prompts(self, examples: Sequence[Example], texts: list[str]) -> list[list[int]]: ...

    def encode_after(self, before: Sequence[str], texts: list[str]) -> list[list[int]]: ...

    def cut_prompt(self, ids: list[int]) -> list[int]: ...

    def can_continue(self, between: str) -> bool: ...


@dataclass(slots=True)
class _Conversation:
    """One logged answer with all that led to it, or a prompt alone."""

    example: Example
    messages: Messages
    trained: list[int]
    """The places of the turns to train. For a prompt alone, the place of the turn to come."""
    variables: Variables
    is_cut: bool = False

    def after(self, history: Messages, trained: Sequence[int]) -> "_Conversation":
        """With a shorter history before its last trained turn. Surviving turns stay trained."""
        *earlier, last = trained
        wanted = {id(self.messages[place]) for place in earlier}
        kept = [place for place, message in enumerate(history) if place and id(message) in wanted]
        whole = [*history, *self.messages[last : last + 1]]
        return _Conversation(self.example, whole, [*kept, len(history)], self.variables, True)


@dataclass(slots=True)
class _Sequence:
    """Turns that the model reads in one pass."""

    ids: list[int]
    replies: list[tuple[int, int]]
    """Where each trained turn starts and ends."""

    @property
    def longest_context(self) -> list[int]:
        return self.ids[: self.replies[-1][0]]


def trained_turns(messages: Messages, start: int, one: Completion, turns: str | None) -> list[int]:
    """Which of a conversation's turns the answer that begins at `start` trains."""
    places = trainable(messages)
    if turns == "last":
        return places[-1:]
    is_unscored_conversation = one.whole_conversation and one.reward is None
    first = 1 if turns == "all" or is_unscored_conversation else start  # A greeting has no prompt.
    return [place for place in places if place >= first]


class ChatEncoder:
    """Tokenizes conversations, and shortens those that are over the limits."""

    def __init__(self, encoder: Encoder, template: ChatTemplate, writer: TurnWriter) -> None:
        self._encoder, self._template = encoder, template
        spell = encoder.tokenizer.convert_ids_to_tokens
        self._writer = ConversationWriter(template, writer, spell, encoder.can_continue)

    def encode(
        self, examples: Sequence[Example], cut: bool, roughly: bool = False
    ) -> list[Encoded]:
        """`roughly` is faster, but only the lengths are right, and not the groups."""
        conversations = [
            [self._bounded(one, cut) for one in self._conversations(example)]
            for example in examples
        ]
        sequences = iter(self._sequences([one for some in conversations for one in some], roughly))
        return [
            self._encoded(some, list(islice(sequences, len(some))), cut) for some in conversations
        ]

    def _bounded(self, conversation: _Conversation, cut: bool) -> _Conversation:
        """Shorten a very long conversation now, so that turns to be cut are never tokenized."""
        history = conversation.messages[: conversation.trained[-1]]
        if not _is_bounded(history) and (less := shortened(history, _is_bounded)):
            conversation = conversation.after(less, conversation.trained)
        if cut and len(conversation.trained) > FEW_TURNS:
            history = conversation.messages[: conversation.trained[-1]]
            if not self._fits(self._prompt_ids(conversation, history)):
                return self._shortened(conversation, conversation.trained)
        return conversation

    def _conversations(self, example: Example) -> list[_Conversation]:
        prompt, found = self._encoder.messages(example), []
        for one in example.completions:
            messages = self._encoder.messages(example, one.messages)
            trained = trained_turns(messages, len(prompt), one, self._encoder.settings.turns)
            variables = self._template.variables(one.columns or example.columns, prompt)
            found.append(_Conversation(example, messages, trained, variables))
        if found:
            return found
        variables = self._template.variables(example.columns, prompt)
        return [_Conversation(example, prompt, [len(prompt)], variables)]

    def _sequences(
        self, conversations: Sequence[_Conversation], roughly: bool = False
    ) -> list[list[_Sequence]]:
        """All texts go to the tokenizer together, which is several times as fast."""
        encoder = self._encoder
        written = [
            self._writer.write(one.messages, one.trained, one.variables, roughly)
            for one in conversations
        ]
        owners: dict[tuple[int, str], Example] = {}  # A prompt's answers share its ids.
        before, texts = [], []
        for conversation, turns in zip(conversations, written, strict=True):
            for turn, gap in turns:
                if gap is None:
                    owners[id(conversation.example), turn.context] = conversation.example
                else:
                    before.append(turn.context[: len(turn.context) - len(gap)])
                    texts.append(gap)
                if conversation.example.completions:
                    before.append(turn.context)
                    texts.append(turn.reply)
        encoded = encoder.encode_prompts([*owners.values()], [text for _, text in owners])
        contexts = dict(zip(owners, encoded, strict=True))
        pieces = iter(encoder.encode_after(before, texts))

        found: list[list[_Sequence]] = []
        for conversation, turns in zip(conversations, written, strict=True):
            found.append(sequences := [])
            for turn, gap in turns:
                if gap is None:
                    ids = contexts[id(conversation.example), turn.context]
                    sequences.append(_Sequence(list(ids), []))
                else:
                    sequences[-1].ids += next(pieces)
                ids = sequences[-1].ids
                start = len(ids)
                if conversation.example.completions:
                    ids += next(pieces)
                    ids += [] if turn.added_end is None else [turn.added_end]
                sequences[-1].replies.append((start, len(ids)))
        return found

    def _encoded(
        self, conversations: Sequence[_Conversation], answers: list[list[_Sequence]], cut: bool
    ) -> Encoded:
        example = conversations[0].example
        prompt_length = max(
            sum(token >= 0 for token in one.longest_context) for some in answers for one in some
        )
        lengths = [
            max(end - start for one in some for start, end in one.replies) for some in answers
        ]
        too_long = [place for place, some in enumerate(answers) if cut and not self._all_fit(some)]
        for place in too_long:
            answers[place] = self._within_limit(conversations[place])
        is_cut = bool(too_long) or any(one.is_cut for one in conversations)
        limit = self._encoder.settings.completion_limit if cut else max(lengths)
        prompt, *others = (some[0].ids[: some[0].replies[0][0]] for some in answers)
        if not example.completions:
            return Encoded(Group(prompt, []), prompt_length, [], is_cut)
        if any(other != prompt for other in others):
            asked = Example(example.prompt, (), example.columns, example.images)
            prompt = list(self.encode([asked], cut)[0].group.prompt)
        return Encoded(_group(prompt, answers, limit), prompt_length, lengths, is_cut)

    def _all_fit(self, sequences: Sequence[_Sequence]) -> bool:
        return all(self._fits(sequence.longest_context) for sequence in sequences)

    def _fits(self, ids: list[int]) -> bool:
        return len(self._encoder.cut_prompt(ids)) == len(ids)

    def _within_limit(self, conversation: _Conversation) -> list[_Sequence]:
        """Drop old turns until the last turn's prompt fits, and train the turns that remain."""
        short = self._shortened(conversation, conversation.trained)
        [sequences] = self._sequences([short])
        if self._all_fit(sequences):
            return sequences
        # An earlier prompt is the longer one, as when it holds reasoning that is later stripped.
        alone = [self._shortened(short, [place]) for place in short.trained]
        return [sequence for [sequence] in self._sequences(alone)]

    def _shortened(self, conversation: _Conversation, trained: list[int]) -> _Conversation:
        messages, last = conversation.messages, trained[-1]
        ids = partial(self._prompt_ids, conversation)
        history = shortened(messages[:last], lambda some: self._fits(ids(some)))
        if history is None:
            limit = self._encoder.settings.prompt_limit
            self._template.warn(
                "A system prompt, tools and role headers alone take more than "
                f"{counted(limit, 'token')}. They are never cut, so there --max-prompt-tokens "
                "counts only the rest."
            )
            room = min(len(ids(barest(messages[:last]))) + limit, self._encoder.prompt_room)
            history = shortened(messages[:last], lambda some: len(ids(some)) <= room)
        if history is None:
            raise UserError(
                "A system prompt, tools and role headers alone take more than the "
                f"{counted(self._encoder.prompt_room, 'position')} that the model has for a "
                "prompt. Shorten them, lower --max-completion-tokens, or choose a model with more "
                "positions."
            )
        return conversation.after(history, trained)

    def _prompt_ids(self, conversation: _Conversation, history: Messages) -> list[int]:
        text = self._template.render(history, conversation.variables, prompt=True)
        return self._encoder.encode_prompts([conversation.example], [text])[0]


def _is_bounded(history: Messages) -> bool:
    return sum(len(message["content"]) for message in history) <= MAX_TEXT_CHARS


def _group(prompt: list[int], answers: Sequence[Sequence[_Sequence]], limit: int) -> Group:
    """Each answer's sequences end to end. Only the first `limit` tokens of a turn are trained."""
    completions, masks, restarts = [], [], []
    for sequences in answers:
        ids: list[int] = []
        mask: list[bool] = []
        starts = []
        for sequence in sequences:
            own: list[bool] = []
            for start, end in sequence.replies:
                own += [False] * (start - len(own)) + [True] * min(end - start, limit)
            skipped = len(prompt)
            if ids or sequence.ids[: sequence.replies[0][0]] != prompt:
                skipped = 0
                starts.append(len(ids))
            ids += sequence.ids[skipped : len(own)]
            mask += own[skipped:]
        completions.append(ids)
        masks.append(mask)
        restarts.append(starts)
    if all(map(all, masks)):
        return Group(prompt, completions)
    return Group(prompt, completions, masks, restarts if any(restarts) else None)
