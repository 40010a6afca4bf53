"""Fills the HTML templates, so that whatever a user wrote stays text."""

from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from upweight.evaluation import charts, labels, sample_display
from upweight.evaluation.verdict import outcome_of
from upweight.runtime.terminal import printable


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("upweight.evaluation"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_spell_out_controls,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "label": labels.label,
        "meaning": lambda name: labels.described(name).meaning,
        "in_training": labels.meaning_in_training,
        "number": labels.number,
        "span": labels.span,
        "duration": labels.duration,
        "outcome": outcome_of,
        "segments": sample_display.segments,
        "shown_turns": sample_display.shown_turns,
        "thumbnails": sample_display.thumbnails,
        "whisker": charts.whisker,
        "share_whisker": charts.share_whisker,
        "side": labels.SIDES.get,
    }
    return environment


def _spell_out_controls(value: Any) -> Any:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value
