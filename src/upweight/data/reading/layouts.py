"""Recognising how a file's rows hold prompts, answers and scores."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from upweight.data.cells import ScoreReader, structure, verdict
from upweight.data.chats import is_chat, is_transcript
from upweight.data.columns import (
    CONTEXT_NAMES,
    NAMES,
    all_columns,
    flagged_columns,
    listing,
    named,
    plain,
    sparse_roles,
    values_of,
)
from upweight.data.reading.context_columns import (
    find_context,
    holds_identifiers,
    is_earlier_talk,
    warn_of_answer_parts,
)
from upweight.data.reading.conversations import has_answer
from upweight.data.reading.score_columns import SCORE_ROLES, other_scores, with_more_scores
from upweight.data.rows import CellError, Row
from upweight.errors import UserError
from upweight.settings.data import ReadSettings
from upweight.settings.episodes import EpisodeSettings

log = logging.getLogger(__name__)

_QUESTIONS = ("instruction", "question", "query", "input", "problem", "user_message", "message")
_OFTEN_IDS = ("user", "request", "source", "document", "article", "context", "history")


@dataclass(frozen=True)
class DataLayout:
    """Which column of a file holds what, and how its scores are written."""

    name: str
    columns: dict[str, str]
    """The column for each role that the file has."""
    score: ScoreReader
    as_chat: bool = False
    """Some prompts gain a system prompt or a history, so all are to be conversations."""
    question: str | None = None
    """What to ask the user, if columns look like scores and none is known for the reward."""

    @property
    def has_scores(self) -> bool:
        return has_scores(self.name, self.columns)


def has_scores(layout: str, columns: Mapping[str, str]) -> bool:
    """Ranks within a row only give its order. Those of separate rows stand in for scores."""
    ranks = () if layout == "ranked" else ("rank",)
    return not columns.keys().isdisjoint((*SCORE_ROLES, "sentences", "turn_rewards", *ranks))


def recognise(sample: Sequence[Row], settings: ReadSettings) -> DataLayout:
    """The layout of a file that begins with these rows."""
    search = _ColumnMatcher(sample, settings)
    search.find_texts()
    has_answers = search.columns.keys() & {"completion", "chosen", "messages"}
    if has_answers:
        if settings.reward_column != "none":
            search.find_scores()
    elif "reward" in search.columns:
        raise UserError(
            f"{sample[0].where}: no column has a usual name for the answer that is scored. "
            f"Name it with --completion-column. {listing(sample[0])}"
        )
    elif scores := [column for column in search.candidates("reward") if search.values(column)]:
        log.warning(
            f"{sample[0].where}: there are scores in {scores[0]!r}, but no column has a usual "
            f"name for an answer. Name it with --completion-column. {listing(sample[0])}"
        )
    search.take("metadata")
    for role in sparse_roles(settings):
        search.take(role)
    search.columns = find_context(sample, search.columns, settings) | search.columns
    if has_answers:
        warn_of_answer_parts(sample, search.columns)
    finds_reward = has_answers and not settings.reward_column
    question = other_scores(sample, search.columns) if finds_reward else None
    roles = dict.fromkeys([*NAMES, *search.columns])
    columns = {role: search.columns[role] for role in roles if role in search.columns}
    values = [v for role in SCORE_ROLES if role in columns for v in search.values(columns[role])]
    score = ScoreReader.fit(values, settings.decimal_mark)
    systems, histories = (
        search.values(columns[r]) if r in columns else [] for r in ("system", "history")
    )
    as_chat = bool(systems) or any(map(_is_list, histories))
    return DataLayout(search.name(), columns, score, as_chat, question)


class _ColumnMatcher:
    """Assigns columns to roles, one role at a time."""

    def __init__(self, sample: Sequence[Row], settings: ReadSettings) -> None:
        self._sample = sample
        self._all = Row(dict.fromkeys(all_columns(sample)), sample[0].where)
        self._finds_history = not settings.history_column
        # An environment's first observation may be all the prompt that there is.
        self._needs_prompt = not (isinstance(settings, EpisodeSettings) and settings.environment)
        self.columns = flagged_columns(self._all, settings)

    def values(self, column: str) -> list[Any]:
        return values_of(self._sample, column)

    def candidates(self, role: str) -> list[str]:
        return named([c for c in self._all.values if c not in self.columns.values()], NAMES[role])

    def take(self, role: str) -> None:
        if role not in self.columns and (found := self.candidates(role)):
            self.columns[role] = found[0]

    def find_texts(self) -> None:
        flagged = set(self.columns)
        if "completion" not in flagged or flagged & {"chosen", "rejected"}:
            self._find_pair(required=bool(flagged & {"chosen", "rejected"}))
        if self._finds_history and "prompt" not in flagged:
            self._find_history()
        if "chosen" not in self.columns and not flagged & {"prompt", "completion"}:
            self._find_conversation()
        if "messages" in self.columns:
            return
        if "chosen" not in self.columns:
            self.take("completion")
        self._find_prompt()
        is_whole = self._name("prompt") in NAMES["messages"] and "completion" in self.columns
        if is_whole and self._ends_with_answer(self.columns["prompt"]):
            log.warning(
                f"{self._all.where}: the answers are those in {self.columns['completion']!r}, "
                f"in place of those that end {self.columns['prompt']!r}."
            )
        if "prompt" not in flagged and self._name("prompt") == "instruction":
            self.take("input")  # Alpaca and Dolly keep a part of the prompt there

    def find_scores(self) -> None:
        self._find_usual_scores()
        if not self.candidates("sentences"):
            listed = "completion" in self.columns and self._holds_lists("completion")
            self.columns = with_more_scores(self._sample, self.columns, listed)

    def _find_usual_scores(self) -> None:
        self.take("components")
        if "chosen" in self.columns:
            self._find_pair_scores()
            return
        for column in named(self._all.values, ["label"]):
            values = self.values(column)
            if values and all(verdict(value) is not None for value in values):
                self.columns["label"] = column
        if "reward" in self.columns:
            return
        found = self.candidates("reward")
        scored = self.columns.keys() & {"label", "components"} or self.candidates("sentences")
        if not found and not scored:
            found = [c for c in self.candidates("maybe_reward") if self._holds_scores(c)]
        if found:
            self.columns["reward"] = found[0]

    def name(self) -> str:
        if "chosen" in self.columns:
            return "pairs"
        if "messages" in self.columns:
            return "chat"
        if "completion" not in self.columns:
            return "prompts"
        if self._name("completion") == "suffix" and self._holds_lists("completion"):
            # `upweight score` adds the components, and its rewards are not PRO's logits.
            return "pro-scored" if "components" in self.columns else "pro"
        if self._name("completion") in ("completions", "responses"):
            return "ranked" if self._holds_lists("completion") else "log"
        if self._name("prompt") == "prompt_or_input_text":
            return "a-lol"
        return "labelled" if "label" in self.columns else "log"

    def _find_pair(self, required: bool) -> None:
        if required or (self.candidates("chosen") and self.candidates("rejected")):
            for role in ("chosen", "rejected"):
                self.take(role)
                if role not in self.columns:
                    raise self._missing(f"the {role} answer", f"--{role}-column")
            if "completion" in self.columns:
                raise UserError("Give --completion-column or the columns of a pair, not both.")

    def _find_history(self) -> None:
        """A conversation beside a question and its answer may be what was said before them."""
        questions = named(self.candidates("prompt"), _QUESTIONS)
        answers = [
            self.columns.get("chosen") or self.columns.get("completion"),
            *self.candidates("completion"),
        ]
        answer = next(filter(None, answers), None)
        for column in self.candidates("messages")[:1] if questions and answer else ():
            if self._ends_with_answer(column) and is_earlier_talk(
                self._sample, column, [questions[0], str(answer)]
            ):
                self.columns["history"] = column

    def _find_conversation(self) -> None:
        """Use a column of whole conversations, unless prompt and answer have their own."""
        prompts = self.candidates("prompt")
        for column in self.candidates("messages")[:1]:
            if not (prompts and self.candidates("completion")):
                is_whole = any(map(self._is_answered, self.values(column)))
            else:  # It would be preferred as the prompt, with the answer in it.
                is_whole = plain(prompts[0]) != "prompt" and self._ends_with_answer(column)
            if is_whole:
                self.columns["messages"] = column

    def _ends_with_answer(self, column: str) -> bool:
        with suppress(CellError):  # reported, with its line, when the row is read
            conversations = filter(is_chat, self.values(column))
            return any(has_answer(value, is_rated=False) for value in conversations)
        return False

    def _is_answered(self, conversation: Any) -> bool:
        """One that ends with the user is a prompt, unless the row rates what was said before."""
        with suppress(CellError):  # reported, with its line, when the row is read
            if not _holds_its_prompt(conversation):
                return False
            if is_transcript(conversation):
                return True
            rated = [
                *filter(self.values, self.candidates("reward")),
                *filter(self._holds_scores, self.candidates("maybe_reward")),
            ]
            return has_answer(conversation, is_rated=bool(rated) or "reward" in self.columns)
        return True

    def _find_prompt(self) -> None:
        if "prompt" in self.columns:
            return
        answers = self.columns.get("chosen") or self.columns.get("completion") or ""
        found = self._likely_prompts([*self.candidates("prompt"), *self.candidates("messages")])
        if chats := [c for c in found if any(map(is_chat, self.values(c)))]:
            found = found if plain(found[0]) == "prompt" else chats
        if any(map(_holds_its_prompt, self.values(answers))):
            found = named(found, ["prompt"])  # a column such as `source` is then something else
        elif not found and "chosen" not in self.columns and self._needs_prompt:
            raise self._missing("the prompt", "--prompt-column")
        if found:
            self.columns["prompt"] = found[0]

    def _likely_prompts(self, found: list[str]) -> list[str]:
        """Less the names of speakers or sources, and the context of another column's question."""
        if (
            named(found, ["user_message", "message", "text"])
            and self._name("completion") != "assistant"
        ):
            found = [column for column in found if plain(column) != "user"]
        ids = [c for c in named(found, _OFTEN_IDS) if holds_identifiers(self.values(c))]
        found = [column for column in found if column not in ids] or found
        context = named(found, [*CONTEXT_NAMES["history"], *CONTEXT_NAMES["context"]])
        has_question = named(found, [*_QUESTIONS, "user", "request"])
        return [column for column in found if column not in context or not has_question]

    def _find_pair_scores(self) -> None:
        for column in named(self._all.values, ["reward", "rewards"]):
            if any(map(_is_list, self.values(column))):
                self.columns.setdefault("reward", column)
        sides = ("chosen_reward", "rejected_reward")
        if "reward" not in self.columns and all(map(self.candidates, sides)):
            for role in sides:
                self.take(role)

    def _name(self, role: str) -> str:
        return plain(self.columns.get(role, ""))

    def _holds_lists(self, role: str) -> bool:
        values = self.values(self.columns[role])
        return sum(_is_list(value) and not is_chat(value) for value in values) * 2 > len(values)

    def _holds_scores(self, column: str) -> bool:
        values, readable = self.values(column), 0
        for value in values:
            with suppress(CellError):
                readable += ScoreReader("point")(value) is not None
        return readable * 2 > len(values)

    def _missing(self, what: str, option: str) -> UserError:
        return UserError(
            f"{self._all.where}: no column has a usual name for {what}. "
            f"Name it with {option}. {listing(self._all)}"
        )


def _is_list(value: Any) -> bool:
    with suppress(CellError):
        return isinstance(structure(value), list)
    return False


def _holds_its_prompt(answer: Any) -> bool:
    return is_transcript(answer) or (is_chat(answer) and len(answer) > 1)
