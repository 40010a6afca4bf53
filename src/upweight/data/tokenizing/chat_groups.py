"""Conversations as groups: which turns are trained, and in how many sequences."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, Protocol

from upweight.data.messages import trainable
from upweight.data.records import Completion, Example, Group, Message
from upweight.data.tokenizing.coverage import Coverage
from upweight.data.tokenizing.shortening import barest, shortened
from upweight.data.tokenizing.template import ChatTemplate, Messages, TemplateRefusal, Variables
from upweight.data.tokenizing.turns import Turn, TurnWriter
from upweight.errors import UserError
from upweight.settings.prompts import PromptSettings


class Encoded(NamedTuple):
    """An example's group, and how its texts compare with the length limits."""

    group: Group
    prompt_length: int
    """Of the longest context that a trained turn has, before any cut."""
    completion_lengths: Sequence[int]
    """Of each answer's longest turn, before any cut."""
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
    is_scored = one.reward is not None and one.ranking is None and not one.episode
    if turns == "last" or (turns is None and is_scored):
        return places[-1:]
    is_unscored_conversation = one.whole_conversation and one.reward is None
    first = 1 if turns == "all" or is_unscored_conversation else start  # A greeting has no prompt.
    return [place for place in places if place >= first]


class ChatEncoder:
    """Joins a conversation's turns in one sequence for as long as each prompt extends the last."""

    def __init__(self, encoder: Encoder, template: ChatTemplate, writer: TurnWriter) -> None:
        self._encoder, self._template, self._writer = encoder, template, writer
        self._coverage = Coverage(template, writer)

    def encode(self, examples: Sequence[Example], cut: bool) -> list[Encoded]:
        conversations = [self._conversations(example) for example in examples]
        sequences = iter(self._sequences([one for some in conversations for one in some]))
        return [
            self._encoded(some, list(islice(sequences, len(some))), cut) for some in conversations
        ]

    def _conversations(self, example: Example) -> list[_Conversation]:
        prompt, found = self._encoder.messages(example), []
        for one in example.completions:
            answer = one.turns or [Message(role="assistant", content=one.text)]
            messages = self._encoder.messages(example, answer)
            trained = trained_turns(messages, len(prompt), one, self._encoder.settings.turns)
            variables = self._template.variables(one.columns or example.columns, prompt)
            found.append(_Conversation(example, messages, trained, variables))
        return found or [self._asked(example)]

    def _asked(self, example: Example) -> _Conversation:
        prompt = self._encoder.messages(example)
        return _Conversation(
            example, prompt, [len(prompt)], self._template.variables(example.columns, prompt)
        )

    def _turns(self, conversation: _Conversation) -> list[Turn]:
        messages, turns = conversation.messages, []
        for place in conversation.trained:
            try:
                turns.append(self._turn(messages, place, conversation.variables))
            except TemplateRefusal as error:
                asked = [turn["content"] for turn in messages[:place] if turn["role"] == "user"]
                if asked or place == conversation.trained[-1]:
                    where = f" The conversation begins {asked[0][:60]!r}." if asked else ""
                    raise TemplateRefusal(f"{error}{where}") from error
                # It is a greeting that no model could be asked for, and so only context.
        return turns

    def _turn(self, messages: Messages, place: int, variables: Variables) -> Turn:
        history, answer = messages[:place], messages[place] if place < len(messages) else None
        if answer:
            turn = self._writer.write(history, answer, variables)
        else:
            turn = Turn(self._template.render(history, variables, prompt=True))
        self._coverage.require(history, answer, variables)
        return turn

    def _sequences(self, conversations: Sequence[_Conversation]) -> list[list[_Sequence]]:
        """All texts go to the tokenizer together, which is several times as fast."""
        encoder = self._encoder
        written = [self._turns(conversation) for conversation in conversations]
        gaps = [self._gaps(turns) for turns in written]
        owners: dict[tuple[int, str], Example] = {}  # A prompt's answers share its ids.
        before, texts = [], []
        for conversation, turns, between in zip(conversations, written, gaps, strict=True):
            for turn, gap in zip(turns, between, strict=True):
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
        for conversation, turns, between in zip(conversations, written, gaps, strict=True):
            found.append(sequences := [])
            for turn, gap in zip(turns, between, strict=True):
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

    def _gaps(self, turns: Sequence[Turn]) -> list[str | None]:
        """The text between each turn and the one before, or None where a sequence begins."""
        gaps: list[str | None] = []
        so_far = None
        for context, reply, added_end in turns:
            gap = context[len(so_far) :] if so_far and context.startswith(so_far) else None
            gaps.append(gap if gap is not None and self._encoder.can_continue(gap) else None)
            end = (
                ""
                if added_end is None
                else self._encoder.tokenizer.convert_ids_to_tokens(added_end)
            )
            so_far = context + reply + end
        return gaps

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
        limit = self._encoder.settings.completion_limit if cut else max(lengths)
        prompt, *others = (some[0].ids[: some[0].replies[0][0]] for some in answers)
        if not example.completions:
            return Encoded(Group(prompt, []), prompt_length, [], bool(too_long))
        if any(other != prompt for other in others):
            asked = Example(example.prompt, (), example.columns, example.images)
            prompt = list(self.encode([asked], cut)[0].group.prompt)
        return Encoded(_group(prompt, answers, limit), prompt_length, lengths, bool(too_long))

    def _all_fit(self, sequences: Sequence[_Sequence]) -> bool:
        return all(self._fits(sequence.longest_context) for sequence in sequences)

    def _fits(self, ids: list[int]) -> bool:
        return len(self._encoder.cut_prompt(ids)) == len(ids)

    def _within_limit(self, conversation: _Conversation) -> list[_Sequence]:
        """The last turn decides what is dropped, and the trained turns that remain are trained."""
        short = self._shortened(conversation, conversation.trained)
        [sequences] = self._sequences([short])
        if self._all_fit(sequences):
            return sequences
        # An earlier prompt is the longer one, as when it holds reasoning that is later stripped.
        alone = [self._shortened(short, [place]) for place in short.trained]
        return [sequence for [sequence] in self._sequences(alone)]

    def _shortened(self, conversation: _Conversation, trained: list[int]) -> _Conversation:
        example, messages = conversation.example, conversation.messages
        *earlier, last = trained

        def ids(history: Messages) -> list[int]:
            text = self._template.render(history, conversation.variables, prompt=True)
            return self._encoder.encode_prompts([example], [text])[0]

        history = shortened(messages[:last], lambda some: self._fits(ids(some)))
        if history is None:
            limit = self._encoder.settings.prompt_limit
            self._template.warn(
                f"A system prompt, tools and role headers alone take more than {limit} tokens. "
                "They are never cut, so there --max-prompt-tokens counts only the rest."
            )
            room = min(len(ids(barest(messages[:last]))) + limit, self._encoder.prompt_room)
            history = shortened(messages[:last], lambda some: len(ids(some)) <= room)
        if history is None:
            raise UserError(
                "A system prompt, tools and role headers alone take more than the "
                f"{self._encoder.prompt_room} positions that the model has for a prompt. Shorten "
                "them, lower --max-completion-tokens, or choose a model with more positions."
            )
        wanted = {id(messages[place]) for place in earlier}
        kept = [place for place, message in enumerate(history) if place and id(message) in wanted]
        whole = [*history, *messages[last : last + 1]]
        return _Conversation(example, whole, [*kept, len(history)], conversation.variables)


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
