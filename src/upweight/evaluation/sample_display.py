"""How the report shows a sample: its images as thumbnails, its sentences in colour, its turns."""

import base64
import io
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from upweight.data.images import open_picture
from upweight.data.messages import message_text, reasoning_field
from upweight.data.reading.episodes import COLUMN, turns_in
from upweight.data.records import Picture
from upweight.errors import UserError
from upweight.evaluation.records import Output, ScoredSentence

THUMBNAIL_PIXELS = 480
THUMBNAILS = 4
"""The most for one example, which bounds the size of a page."""
_SMALLEST_COLOUR_SCALE = 0.5


class Segment(NamedTuple):
    """A piece of an answer: a scored sentence, or the text between two."""

    text: str
    sentence: ScoredSentence | None = None


def segments(output: Output) -> list[Segment]:
    """The whole answer, cut at the ends of its scored sentences."""
    text, parts, done = output.completion, [], 0
    for sentence in output.sentences:
        parts.append(Segment(text[done : sentence.start]))
        parts.append(Segment(text[sentence.start : sentence.end], sentence))
        done = sentence.end
    return [part for part in (*parts, Segment(text[done:])) if part.text]


class ShownTurn(NamedTuple):
    """A turn of an episode, with its calls as text."""

    speaker: str
    text: str
    reward: float | None = None


def shown_turns(output: Output) -> list[ShownTurn]:
    """All that follows the data's prompt."""
    assert output.episode
    facts, turns = output.episode[COLUMN], turns_in(output.episode)
    shown = [ShownTurn("observation", facts["observation"])] * bool(facts["observation"])
    for turn in turns:
        shown += [ShownTurn("reasoning", text) for text in filter(None, [reasoning_field(turn)])]
        shown.append(
            ShownTurn(turn.get("name", turn["role"]), message_text(turn), turn.get("reward"))
        )
    ending = facts["error"] or "cut off at a limit" * facts["truncated"]
    return shown + [ShownTurn("ended", ending)] * bool(ending)


def colour_scale(outputs: Iterable[Output]) -> float:
    """The distance from neutral that gets the strongest colour."""
    distances = (abs(one.above_neutral) for output in outputs for one in output.sentences)
    return max([_SMALLEST_COLOUR_SCALE, *distances])


def thumbnails(pictures: Sequence[Picture]) -> list[str]:
    """Data URIs of the first few. Precomputed features and missing files have none."""
    return list(filter(None, map(_thumbnail, pictures[:THUMBNAILS])))


def _thumbnail(picture: Picture) -> str | None:
    try:
        image = open_picture(picture)
    except UserError:  # A file that went missing must not stop the report.
        return None
    if image is None:
        return None
    image.thumbnail((THUMBNAIL_PIXELS, THUMBNAIL_PIXELS))
    image.info.clear()  # Or its metadata would be copied into the page.
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=80)
    return "data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode()
