"""The files of a hand-off folder: a directory for each round, with requests and replies."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, ValidationError

from upweight.data.records import Picture
from upweight.data.rows import quote
from upweight.errors import UserError
from upweight.judges.records import FORMAT_VERSION, Reply, Request, Task
from upweight.judges.replies import as_value, from_value, json_objects
from upweight.judges.wording import FIELDS, LISTS, encoded, expected, shown
from upweight.runtime.cache import digest
from upweight.runtime.files import atomic, json_line, writing
from upweight.runtime.text import read_text
from upweight.runtime.versions import check_version

_ROUND = re.compile(r"round-(\d+)-[0-9a-f]{8}")
_REPLY_SUFFIXES = (".jsonl", ".json", ".txt")
_STRAIGHT_QUOTES = str.maketrans("\u201c\u201d\u201e\u00a0", '""" ')

log = logging.getLogger(__name__)


class _RequestRow(BaseModel):
    """A line of requests.jsonl."""

    format_version: int
    id: str
    task: Task
    rubric: Any  # pydantic's str refuses a lone surrogate
    question: Any
    images: list[Annotated[str, Field(pattern=r"^images/[0-9a-f]+\.(png|jpeg)$")]]


@dataclass
class Round:
    """One batch of requests and its replies, in a directory of the hand-off folder."""

    path: Path
    _warned: set[str] = field(default_factory=set)

    @classmethod
    def all_in(cls, folder: Path) -> list[Self]:
        """Oldest first."""
        found = [(int(m[1]), p) for p in folder.glob("round-*") if (m := _ROUND.fullmatch(p.name))]
        return [cls(path) for _, path in sorted(found)]

    @classmethod
    def post(cls, folder: Path, requests: Sequence[Request]) -> Self:
        """A new round, which appears only once all its files are written."""
        last = [int(one.path.name.split("-")[1]) for one in cls.all_in(folder)[-1:]]
        path = folder / f"round-{sum(last) + 1:04d}-{digest([r.id for r in requests])[:8]}"
        with atomic(path) as scratch:
            scratch.mkdir()
            pictures = {p.digest: p for request in requests for p in request.images}
            files = {name: _save(picture, scratch) for name, picture in pictures.items()}
            lines = (json_line(_row(request, files)) for request in requests)
            (scratch / "requests.jsonl").write_text("".join(lines), encoding="utf-8")
        posted = cls(path)
        posted.requests = {request.id: request for request in requests}
        return posted

    @cached_property
    def requests(self) -> dict[str, Request]:
        """By id. A request whose text was edited no longer matches its id, and is left out."""
        file = self.path / "requests.jsonl"
        rows = self._rows(file, read_text(file, errors="replace"))
        try:
            stored = dict(map(self._request, rows))
        except (ValidationError, KeyError, TypeError) as error:
            raise UserError(
                f"{file} is damaged ({type(error).__name__}). Restore it, or remove that round."
            ) from error
        for name in stored:
            if name != stored[name].id:
                self._warn(f"{file}: the request {quote(name)} was edited, and is skipped.")
        return {name: request for name, request in stored.items() if name == request.id}

    def replies(self) -> dict[str, Reply]:
        """The replies written so far, by id. If a request has several, the last counts."""
        replies = {}
        for file in sorted(self.path.glob("[rR]e[pq]*")):
            if file.suffix.lower() not in _REPLY_SUFFIXES:
                continue
            try:
                text = read_text(file, errors="replace")
            except UserError:  # An editor is saving it.
                continue
            for row in self._rows(file, text):
                name = str(row.get("id")).strip()
                if name not in self.requests:
                    self._warn(f"{file}: no request of this round has the id {quote(name)}.")
                elif reply := _reply(self.requests[name], row):
                    replies[name] = reply
        return replies

    def answer(self, request: Request, reply: Reply) -> None:
        """Append a reply. Readers skip an unfinished line, so this needs no lock."""
        row: dict[str, Any] = {"id": request.id, "tokens": reply.tokens}
        if reply.failure:
            row |= {"failure": reply.failure, "due_to_answer": not reply.is_outage}
        else:
            row[FIELDS[request.task]] = as_value(request, reply)
        with writing(self.path), (self.path / "replies-worker.jsonl").open("ab") as file:
            file.write(json_line(row | {"format_version": FORMAT_VERSION}).encode())

    def _request(self, row: dict[str, Any]) -> tuple[str, Request]:
        stored = _RequestRow.model_validate(row)
        if stored.task in LISTS:
            texts = row[LISTS[stored.task]]
        else:
            texts = [row["answer_A"], row["answer_B"]] if stored.task == "pair" else [row["answer"]]
        paths = [(self.path / name).absolute() for name in stored.images]
        return stored.id, Request(
            stored.task,
            str(stored.rubric),
            str(stored.question),
            [str(text) for text in texts],
            [str(text) for text in row.get("reference_answers", ())],
            [Picture(path.stem, str(path)) for path in paths],
        )

    def _rows(self, file: Path, text: str) -> list[dict[str, Any]]:
        """The objects in a file, however an editor encoded, indented or separated them."""
        rows, read = [], 0
        for row, start, end in [*json_objects(text), (None, len(text), 0)]:
            if re.search(r"[^\s,\[\]\ufeff\x1a]", between := text[read:start]):
                mended = re.sub(r",\s*}", "}", between.translate(_STRAIGHT_QUOTES))
                found = [one for one, _, _ in json_objects(mended)]
                if len(found) < max(1, mended.count('"id"')):
                    line = text.count("\n", 0, start - len(between.lstrip())) + 1
                    self._warn(f"{file}, from line {line}: some of this is not JSON. Mend it.")
                rows += found
            rows += [row] if row else []
            read = end
        for row in rows:
            check_version(row, FORMAT_VERSION, file)
        return rows

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning("%s", message)


def _save(picture: Picture, folder: Path) -> str | None:
    if not (image := encoded(picture)):
        return None
    name = f"images/{picture.digest}.{image[0]}"
    (folder / "images").mkdir(exist_ok=True)
    (folder / name).write_bytes(image[1])
    return name


def _row(request: Request, files: Mapping[str, str | None]) -> dict[str, Any]:
    """The reply's field comes first and is null, for a person to fill in."""
    return {
        FIELDS[request.task]: None,
        **shown(request),
        "images": [name for picture in request.images if (name := files[picture.digest])],
        "rubric": request.rubric,
        "expected": expected(request),
        "task": request.task,
        "id": request.id,
        "format_version": FORMAT_VERSION,
    }


def _reply(request: Request, row: Mapping[str, Any]) -> Reply | None:
    tokens = max(row["tokens"], 0) if type(row.get("tokens")) is int else 0
    if row.get("failure"):
        reply = Reply(failure=f"{row['failure']!s:.200}")
    elif (value := row.get(FIELDS[request.task])) is not None:
        reply = from_value(request, value)
    else:
        return None
    # A rater's typo must not count against the answer.
    is_outage = bool(reply.failure) and row.get("due_to_answer") is not True
    return replace(reply, tokens=tokens, is_outage=is_outage)
