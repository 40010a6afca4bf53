"""Commonsense triples from ATOMIC10x and ATOMIC-2020."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from upweight.tasks.source import SourceRow, TaskSource, split_named
from upweight.tasks.task import Converted, Dropped, PreparedRow, exchange

RELATIONS = ("HinderedBy", "xAttr", "xEffect", "xIntent", "xNeed", "xReact", "xWant")
MAX_VALIDATION_ROWS = 10_000
_SCORES = ("p_valid_model", "reward")


def convert(source: TaskSource) -> Converted:
    validation_rows = 0
    best: dict[str, PreparedRow] = {}
    for row in _rows(source):
        if isinstance(row, Dropped):
            yield row
        elif row.split == "val":
            validation_rows += 1
            full = validation_rows > MAX_VALIDATION_ROWS
            yield Dropped(f"beyond {MAX_VALIDATION_ROWS:,} validation rows") if full else row
        elif row.split == "test" and "reward" in row.values:
            rival = best.setdefault(row.values["prompt"], row)
            if rival is not row:
                best[row.values["prompt"]] = max(rival, row, key=lambda r: r.values["reward"])
                yield Dropped("a test tail that is not the best-scoring one")
        else:
            yield row
    yield from best.values()


def _rows(source: TaskSource) -> Converted:
    distilled = source.files("atomic10x.jsonl*")
    if not distilled:
        human = source.split_files("*.tsv")
        for record in _triples(source, human) if human else source.records(also="ATOMIC10X.jsonl"):
            yield from _tails(record)
        return
    human_test = list(_triples(source, source.files("test.tsv")))
    for record in map(_with_own_split, source.read(distilled[0])):
        if human_test and record.split == "test":
            yield Dropped("an ATOMIC10x test row, for which ATOMIC-2020's stand")
        else:
            yield from _tails(record)
    for record in human_test:
        yield from _tails(record)


def _with_own_split(record: SourceRow) -> SourceRow:
    return replace(record, split=split_named(record.text("split")))


def _triples(source: TaskSource, files: list[Path]) -> Iterator[SourceRow]:
    """ATOMIC-2020's own files, which have neither a header nor quoting."""
    for file in files:
        for record in source.lines(file):
            cells = [cell.strip() for cell in record.text("line").split("\t")]
            triple = dict(zip(("head", "relation", "tail"), [*cells, ""], strict=False))
            if len(cells) < 2:
                raise record.error("expected a head, a relation and a tail, with tabs between")
            if cells[1].lower() != "relation":
                yield replace(record, values=triple)


def _tails(record: SourceRow) -> Converted:
    head, relation = record.text("head"), record.text("relation")
    tails = (
        record.items("tails", str) if record.has("tails") else [record.text("tail", "completion")]
    )
    score = {"reward": record.number(*_SCORES)} if record.has(*_SCORES) else {}
    for tail in map(str.strip, tails):
        if relation not in RELATIONS:
            yield Dropped("a relation other than the critic's seven")
        elif tail.lower() == "none":
            yield Dropped("the tail is 'none'")
        else:
            prompt = head and f"{head} {relation}"
            yield exchange(prompt, tail, record.split, head, head=head, relation=relation, **score)
