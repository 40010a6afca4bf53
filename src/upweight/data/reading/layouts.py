"""Recognising how a file's rows hold prompts, answers and scores."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from upweight.data.cells import ScoreReader, is_list, mostly_scores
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
    warn_of_corrections,
)
from upweight.data.reading.conversations import has_answer
from upweight.data.reading.score_columns import (
    SCORE_ROLES,
    other_scores,
    with_scores,
)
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


def recognise(sample: Sequence[Row], settings: ReadSettings) -> DataLayout:
    """The layout of a file that begins with these rows."""
    search = _ColumnMatcher(sample, settings)
    if text := search.columns.get("text"):
        return DataLayout("text", {"completion": text}, ScoreReader())
    search.find_texts()
    has_answers = search.columns.keys() & {"completion", "chosen", "messages"}
    if has_answers:
        if settings.reward_column != "none":
            listed = "completion" in search.columns and search.holds_lists("completion")
            search.columns = with_scores(sample, search.columns, listed)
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
        if not settings.corrected_column:
            warn_of_corrections(sample, search.columns)
    finds_reward = has_answers and not settings.reward_column
    question = other_scores(sample, search.columns) if finds_reward else None
    roles = dict.fromkeys([*NAMES, *search.columns])
    columns = {role: search.columns[role] for role in roles if role in search.columns}
    values = [v for role in SCORE_ROLES for v in values_of(sample, columns.get(role))]
    score = ScoreReader.fit(values, settings.decimal_mark)
    systems, histories = (values_of(sample, columns.get(r)) for r in ("system", "history"))
    as_chat = bool(systems) or any(map(is_list, histories))
    return DataLayout(search.name(), columns, score, as_chat, question)


class _ColumnMatcher:
    """Assigns columns to roles, one role at a time."""

    def __init__(self, sample: Sequence[Row], settings: ReadSettings) -> None:
        self._sample = sample
        self._all = Row(dict.fromkeys(all_columns(sample)), sample[0].where)
        self._finds_input = settings.context_column != "none"
        self._finds_history = not settings.history_column
        # An environment's first observation may be all the prompt that there is.
        self._needs_prompt = not (isinstance(settings, EpisodeSettings) and settings.environment)
        self.columns = flagged_columns(self._all, settings)

    def values(self, column: str | None) -> list[Any]:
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
        if "prompt" not in flagged and self._name("prompt") == "instruction" and self._finds_input:
            self.take("input")  # Alpaca and Dolly keep a part of the prompt there

    def name(self) -> str:
        if "chosen" in self.columns:
            return "pairs"
        if "messages" in self.columns:
            return "chat"
        if "completion" not in self.columns:
            return "prompts"
        if self._name("completion") == "suffix" and self.holds_lists("completion"):
            # `upweight score` adds the components, and its rewards are not PRO's logits.
            return "pro-scored" if "components" in self.columns else "pro"
        if self._name("completion") in ("completions", "responses"):
            return "ranked" if self.holds_lists("completion") else "log"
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
        """Take a conversation as the history, if it holds neither the question nor the answer."""
        questions = named(self.candidates("prompt"), _QUESTIONS)
        answer = self._answer_column() or next(iter(self.candidates("completion")), None)
        if questions and answer and (chats := self.candidates("messages")):
            column, exchange = chats[0], [questions[0], answer]
            if self._ends_with_answer(column) and is_earlier_talk(self._sample, column, exchange):
                self.columns["history"] = column

    def _find_conversation(self) -> None:
        """Use a column of whole conversations, unless prompt and answer have their own."""
        prompts = self.candidates("prompt")
        for column in self.candidates("messages")[:1]:
            if not (prompts and self.candidates("completion")):
                is_whole = any(map(self._is_answered, self.values(column)))
            else:  # Taken as the prompt, it would already hold the answer.
                is_whole = plain(prompts[0]) != "prompt" and self._ends_with_answer(column)
            if is_whole:
                self.columns["messages"] = column

    def _ends_with_answer(self, column: str) -> bool:
        with suppress(CellError):  # reported, with its line, when the row is read
            conversations = filter(is_chat, self.values(column))
            return any(has_answer(value, is_rated=False) for value in conversations)
        return False

    def _is_answered(self, conversation: Any) -> bool:
        """Whether it has an answer. One that ends with the user has, if the row is rated."""
        with suppress(CellError):  # reported, with its line, when the row is read
            if not _holds_its_prompt(conversation):
                return False
            if is_transcript(conversation):
                return True
            rated = [
                *filter(self.values, self.candidates("reward")),
                *(c for c in self.candidates("maybe_reward") if mostly_scores(self.values(c))),
            ]
            return has_answer(conversation, is_rated=bool(rated) or "reward" in self.columns)
        return True

    def _find_prompt(self) -> None:
        if "prompt" in self.columns:
            return
        found = self._likely_prompts([*self.candidates("prompt"), *self.candidates("messages")])
        if chats := [c for c in found if any(map(is_chat, self.values(c)))]:
            found = found if plain(found[0]) == "prompt" else chats
        if any(map(_holds_its_prompt, self.values(self._answer_column()))):
            found = named(found, ["prompt"])  # a column such as `source` is then something else
        elif not found and "chosen" not in self.columns and self._needs_prompt:
            raise self._missing("the prompt", "--prompt-column")
        if found:
            self.columns["prompt"] = found[0]

    def _likely_prompts(self, found: list[str]) -> list[str]:
        """Leave out columns of names or ids, and a context that stands beside a question."""
        has_text = named(found, ["user_message", "message", "text"])
        if has_text and self._name("completion") != "assistant":  # `user` then names the speaker
            found = [column for column in found if plain(column) != "user"]
        ids = [c for c in named(found, _OFTEN_IDS) if holds_identifiers(self.values(c))]
        found = [column for column in found if column not in ids] or found
        context = named(found, [*CONTEXT_NAMES["history"], *CONTEXT_NAMES["context"]])
        has_question = named(found, [*_QUESTIONS, "user", "request"])
        return [column for column in found if column not in context or not has_question]

    def _answer_column(self) -> str | None:
        return self.columns.get("chosen") or self.columns.get("completion")

    def _name(self, role: str) -> str:
        return plain(self.columns.get(role, ""))

    def holds_lists(self, role: str) -> bool:
        values = self.values(self.columns[role])
        return sum(is_list(value) and not is_chat(value) for value in values) * 2 > len(values)

    def _missing(self, what: str, option: str) -> UserError:
        return UserError(
            f"{self._all.where}: no column has a usual name for {what}. "
            f"Name it with {option}. {listing(self._all)} If those are data, and no header, give "
            "--column-names."
        )


def _holds_its_prompt(answer: Any) -> bool:
    return is_transcript(answer) or (is_chat(answer) and len(answer) > 1)
