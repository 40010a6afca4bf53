"""IWSLT 2017: TED talks, from English to German."""

import re
from pathlib import Path

from defusedxml import DefusedXmlException, ElementTree

from upweight.errors import UserError
from upweight.tasks.source import TaskSource
from upweight.tasks.task import Converted, Dropped, exchange

_BARE_AMPERSAND = re.compile(r"&(?!(?:amp|lt|gt|quot|apos|#\d+|#x[0-9a-fA-F]+);)")
_DECLARATION = re.compile(r"\A\s*<\?xml.*?\?>")
_TAG_LINE = re.compile(
    r"</?(doc|url|keywords|speaker|talkid|title|description|reviewer|translator)\b"
)

Segments = dict[tuple[str, str], str]
"""Text by talk and place within it."""


def convert(source: TaskSource) -> Converted:
    files = source.files("*.en.xml", "train.tags.*.en")
    if not files:
        for record in source.records(also="*.en.xml, train.tags.en-de.en"):
            pair = record.child("translation") if record.has("translation") else record
            yield exchange(pair.text("en"), pair.text("de"), record.split)
    for file in files:
        yield from _align(source, file)


def _align(source: TaskSource, file: Path) -> Converted:
    partner = file.with_name(re.sub(r"\.en(\.xml)?$", r".de\1", file.name, flags=re.IGNORECASE))
    if not partner.is_file():
        raise UserError(f"{file} needs its German side, {partner.name}, in the same folder.")
    read = _xml_segments if file.suffix.lower() == ".xml" else _line_segments
    english, german = read(source, file), read(source, partner)
    if read is _line_segments and english.keys() != german.keys():
        raise UserError(f"The lines of {file} and {partner.name} do not match. Fetch them again.")
    split = source.split_of(file)
    for place in english | german:
        if place in english and place in german:
            yield exchange(english[place], german[place], split, unit=f"{file.name} {place[0]}")
        else:
            yield Dropped("the sentence is in only one language")


def _xml_segments(source: TaskSource, file: Path) -> Segments:
    # Some of the official files leave & unescaped.
    text = _BARE_AMPERSAND.sub("&amp;", _DECLARATION.sub("", source.text(file)))
    try:
        root = ElementTree.fromstring(text)
    except (ElementTree.ParseError, DefusedXmlException) as error:
        raise UserError(f"{file} is not plain, valid XML: {error}. Fetch it again.") from None
    return {
        (talk.get("docid", ""), segment.get("id", "")): " ".join(
            "".join(segment.itertext()).split()
        )
        for talk in root.iterfind(".//{*}doc")
        for segment in talk.iterfind(".//{*}seg")
    }


def _line_segments(source: TaskSource, file: Path) -> Segments:
    """The training files hold a sentence on each line, and tags between the talks."""
    segments = {}
    talk = place = 0
    for line in source.text(file).rstrip().split("\n"):
        if _TAG_LINE.match(line.strip()):
            talk, place = talk + (place > 0), 0
        else:
            segments[str(talk), str(place)] = " ".join(line.split())
            place += 1
    return segments
