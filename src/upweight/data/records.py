"""The records that pass between the parts."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict

from upweight.data.messages import reasoning_field, trainable

_ENCODER = json.JSONEncoder(sort_keys=True, default=str)
_GOLD_FOR_LOGGED = 32


class Message(TypedDict):
    """One turn. It keeps the data's other fields, such as reasoning, tool calls or a weight."""

    role: str
    content: str


Prompt = str | list[Message]


def as_messages(prompt: Prompt) -> list[Message]:
    return [Message(role="user", content=prompt)] if isinstance(prompt, str) else prompt


def system_prompt_of(example: "Example") -> str | None:
    turns = as_messages(example.prompt)
    return turns[0]["content"] if turns and turns[0]["role"] in ("system", "developer") else None


FAILURES = ("malformed", "unknown_tool", "exception", "timeout")
"""How a call of a tool can fail."""


class Episode(TypedDict):
    """An answer of several turns, with tools or an environment. It is all JSON."""

    prompt: list[Message]
    """Its last message ends with the observation."""
    turns: list[Message]
    observation: str
    """What the environment's `reset` returned."""
    reward: float | None
    """All that the environment gave."""
    turn_rewards: list[float]
    """One for each of the assistant's turns, or none."""
    failures: list[str]
    """One of `FAILURES` for each failed call."""
    error: str
    """How the environment itself failed, if it did."""
    caused_error: NotRequired[bool]
    """Set if the model's action caused the `error`, and not an outage or a failed start."""
    shortened: NotRequired[int]
    """How many of its results and observations were shortened, if any were."""


def episode_counts(episode: Episode) -> dict[str, int]:
    turns: list[Any] = [turn for turn in episode["turns"] if turn["role"] == "assistant"]
    made = sum(len(turn.get("tool_calls", ())) for turn in turns)
    calls = made + episode["failures"].count("malformed")
    return {"turns": len(turns), "calls": calls, "failed_calls": len(episode["failures"])}


RewardKind = Literal["scores", "logits", "implied"]
"""What a file's rewards are. Implied ones stand only for the order of compared answers."""


@dataclass(frozen=True, slots=True)
class Picture:
    """One image of a prompt: a file, bytes that the data held, or only a name."""

    digest: str
    """In hex. Equal for equal contents and names, wherever the file lies."""
    path: str | None = field(default=None, repr=False)
    """Absolute."""
    content: bytes | None = field(default=None, repr=False)
    name: str | None = None
    """From the image_id column: its key in a file of stored features."""


class Sentence(NamedTuple):
    """A stretch of a logged answer, with a reward of its own on the scale of the answer's."""

    start: int
    end: int
    reward: float


@dataclass(frozen=True, slots=True)
class Completion:
    """One logged answer. `reward` is on the file's own scale."""

    text: str
    reward: float | None = None
    rejected: bool = False
    components: Mapping[str, float] = field(default_factory=dict)
    columns: Mapping[str, Any] = field(default_factory=dict)
    """The other columns of the answer's row."""
    ranking: int | None = None
    """Answers that one row compared share this number, and are stored best first."""
    sentences: Sequence[Sentence] = ()
    # planning/migration.py hashes the repr, so any new field needs repr=False.
    turns: Sequence[Message] = field(default=(), repr=False)
    """The messages that follow the prompt, where there is more to them than `text`: reasoning,
    tool calls or several turns. `text` then stands for the last of the assistant's."""
    whole_conversation: bool = field(default=False, repr=False)
    """The row is one whole conversation, so its earlier assistant turns may be trained too."""
    episode: Episode | None = field(default=None, repr=False)
    """Set if the answer is an episode. Its reward is then for all its turns."""
    poor: bool = field(default=False, repr=False, compare=False)
    """The file has ratings, and this answer is not rated above the middle of their scale."""
    is_correction: bool = field(default=False, repr=False)
    """Someone wrote it in place of the row's own answer."""
    logged_reward: float | None = field(default=None, repr=False)
    """In a file with corrections, which change `reward`: the rating that the row itself had."""
    is_doubted: bool = field(default=False, repr=False)
    """Its rating is probably a mistake, since like answers got the opposite."""

    @property
    def is_good(self) -> bool:
        """Whether it may stand as a right answer."""
        return not (self.rejected or self.poor)

    @property
    def messages(self) -> Sequence[Message]:
        return self.turns or [Message(role="assistant", content=self.text)]


Place = tuple[int, int]
"""An example's index, and that of one of its completions."""


class NoGoodAnswer(list[str]):
    """The empty gold of a prompt that has answers, so that it is not taken for a missing column."""


@dataclass(frozen=True, slots=True)
class Example:
    """One prompt with all its logged answers, of which there may be none."""

    prompt: Prompt
    completions: Sequence[Completion] = ()
    columns: Mapping[str, Any] = field(default_factory=dict)
    """The other columns of the prompt's first row."""
    images: Sequence[Picture] = ()
    context: str = ""
    """Tells equal prompts apart where columns reach the model too, as a list of tools does."""
    _prompt_id: bytes = field(default=b"", init=False, repr=False, compare=False)
    """Kept by `splits.prompt_id`, which a run asks for many times."""

    @property
    def key(self) -> str:
        """Equal for equal prompts with equal images and context, and only for them."""
        prompt = _ENCODER.encode(self.prompt) + self.context
        return " ".join([prompt, *(one.digest for one in self.images)]) if self.images else prompt

    @property
    def gold(self) -> list[str]:
        """The answers to compare a generated one with: the good ones."""
        texts = [one.text for one in self.completions if one.is_good]
        return texts if texts or not self.completions else NoGoodAnswer()

    @property
    def answers(self) -> list["Answer"]:
        """Each completion as a reward reads it.

        Comparing all with all would be quadratic, so each gets the first of the gold answers,
        and itself if it is one of the rest.
        """
        gold = self.gold
        first = gold[:_GOLD_FOR_LOGGED] or gold
        rest = set(gold).difference(first)
        return [
            self.answer(one, [*first, one.text] if one.text in rest else first)
            for one in self.completions
        ]

    def answer(self, one: Completion, gold: Sequence[str] = ()) -> "Answer":
        """A completion as a reward reads it. The prompt is everything before its last turn."""
        prompt, reasoning = self.prompt, ""
        if one.turns:
            last = trainable(one.turns)[-1]
            prompt = [*as_messages(prompt), *one.turns[:last]] if last else prompt
            reasoning = reasoning_field(one.turns[last])
        return Answer(
            prompt,
            one.text,
            one.columns,
            gold,
            None,
            self.images,
            self.context,
            reasoning=reasoning,
            episode=one.episode,
        )


@dataclass(frozen=True, slots=True)
class Answer:
    """What a reward reads: a logged or generated answer, with its context."""

    prompt: Prompt
    text: str
    columns: Mapping[str, Any] = field(default_factory=dict)
    gold: Sequence[str] = ()
    token_ids: Sequence[int] | None = None
    """The policy's ids, where the answer was sampled."""
    images: Sequence[Picture] = ()
    context: str = ""
    truncated: bool = False
    """Whether it was sampled, and cut off at the token limit."""
    thinking_opened: bool = False
    """Whether the chat template opened a thinking block, within which the text begins."""
    reasoning: str = ""
    """A logged answer's, where the data keeps it in a field beside the text."""
    episode: Episode | None = None
    """The episode that this answer ends, if any. `token_ids` are then the whole episode's."""
    turn_ends: Sequence[int] = ()
    """Where each of a sampled episode's turns ends in `token_ids`."""
    environment: Any = None
    """The user's own object, as a sampled episode left it."""


class Group(NamedTuple):
    """The token ids of one prompt and its completions: what every method trains on."""

    prompt: Sequence[int]
    completions: Sequence[Sequence[int]]
    loss_masks: Sequence[Sequence[bool]] | None = None
    """False at a completion's tokens that are only context, such as a tool's. None trains all."""
    restarts: Sequence[Sequence[int]] | None = None
    """The places in each completion at which a new sequence begins, with its own context masked
    out. An answer needs several where the chat template rewrites earlier turns."""

    @property
    def loss_mask(self) -> list[bool]:
        """For the tokens of all completions, end to end."""
        if self.loss_masks is None:
            return [True] * sum(map(len, self.completions))
        return [trained for mask in self.loss_masks for trained in mask]

    @property
    def turn_ends(self) -> list[int]:
        """Where each stretch of trained tokens ends."""
        pairs = enumerate(pairwise([*self.loss_mask, False]), 1)
        return [end for end, (trained, goes_on) in pairs if trained and not goes_on]

    def select(self, *places: int) -> "Group":
        """The prompt with only these completions."""
        masks = self.loss_masks and [self.loss_masks[place] for place in places]
        restarts = self.restarts and [self.restarts[place] for place in places]
        return Group(self.prompt, [self.completions[place] for place in places], masks, restarts)

    def split(self) -> list["Group"]:
        """One group for each completion."""
        return [self.select(place) for place in range(len(self.completions))]

    def sequences(self) -> list["Group"]:
        """Groups without restarts, as the model reads them. Trained tokens keep their order."""
        if not self.restarts or not self.loss_masks:
            return [self]
        found = []
        for ids, mask, places in zip(self.completions, self.loss_masks, self.restarts, strict=True):
            if first := places[0] if places else len(ids):
                found.append(Group(self.prompt, [ids[:first]], [mask[:first]]))
            for start, end in pairwise([*places, len(ids)]):
                answer = mask.index(True, start)
                found.append(Group(ids[start:answer], [ids[answer:end]], [mask[answer:end]]))
        return found
