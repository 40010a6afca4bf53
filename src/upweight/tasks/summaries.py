"""News articles with their summaries: XSum and CNN/DailyMail."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from upweight.tasks.source import SourceRow, Split, TaskSource, split_named
from upweight.tasks.task import Converted, Dropped, exchange

# HELM and the copies made from it store the article inside a prompt of their own.
_WRAPPER = re.compile(r"\A###\s*Article:\s*|\s*Summarize the above article in \d+ sentences?\.\Z")
_SECTION = re.compile(r"\[(?:SN|XSUM)\]([A-Z-]+)\[(?:SN|XSUM)\]")


def convert(source: TaskSource) -> Converted:
    for record in _records(source):
        if isinstance(record, Dropped):
            yield record
        else:
            article = _WRAPPER.sub("", record.text("document", "article"))
            summary = record.text("summary", "highlights", "target", "summary_gt")
            yield exchange(article, summary, record.split)


def _records(source: TaskSource) -> Iterator[SourceRow | Dropped]:
    if files := source.files("*.summary"):
        splits, parse = _xsum_splits(source), _parse_summary
    elif files := source.files("*.story"):
        splits, parse = _story_splits(source), _parse_story
    else:
        yield from source.records(also="*.summary, *.story")
        return
    for file in files:
        if splits and file.stem not in splits:
            yield Dropped("in none of the official splits")
        else:
            record = source.record(file, parse(source.text(file)))
            yield replace(record, split=splits.get(file.stem, record.split))


def _parse_summary(text: str) -> dict[str, str]:
    _, *parts = _SECTION.split(text)
    sections = dict(zip(parts[::2], parts[1::2], strict=True))
    summary = sections.get("FIRST-SENTENCE") or sections.get("INTRODUCTION", "")
    return {"article": sections.get("RESTBODY", ""), "summary": summary}


def _parse_story(text: str) -> dict[str, str]:
    article, *highlights = (" ".join(part.split()) for part in text.split("@highlight"))
    return {"article": article, "summary": "\n".join(highlights)}


def _xsum_splits(source: TaskSource) -> Mapping[str, Split | None]:
    return {
        article: split_named(name)
        for listing in map(source.document, source.files("xsum-training-dev-test-split*.json"))
        for name in listing.values
        for article in listing.items(name, str)
    }


def _story_splits(source: TaskSource) -> Mapping[str, Split | None]:
    """A story's file is named after the hash of its address."""
    return {
        hashlib.sha1(url.text("line").encode(), usedforsecurity=False).hexdigest(): url.split
        for file in source.files("all_train.txt", "all_val.txt", "all_test.txt")
        for url in source.lines(file)
    }
