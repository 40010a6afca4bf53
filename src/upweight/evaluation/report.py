"""Chooses what report.html shows, and fills the HTML templates."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from upweight.evaluation import charts, labels, sample_display
from upweight.evaluation.records import Output, Rows, component_names, is_number, series
from upweight.evaluation.summary import Summary
from upweight.evaluation.verdict import Verdict, outcome_of, verdict_of
from upweight.rewards.base import finite
from upweight.runtime.terminal import counted, printable

SAMPLES = 8
TILES = (
    *("reward", "turns", "calls", "failed_calls"),
    *("agreement", "longer_wins", "kl", "length"),
)
TILES_IF_ROOM = ("stop_rate", "accuracy", "perplexity", "distinct_2")
_NOT_CHARTED = ("step", "seconds", "max_steps")


class AnswerPair(NamedTuple):
    """The answers to one prompt before and after training."""

    before: Output | None
    after: Output

    @property
    def change(self) -> float | None:
        old, new = self.before.reward if self.before else None, self.after.reward
        return new - old if is_number(old) and is_number(new) else None


def render_report(
    summary: Summary,
    before: Sequence[Output],
    after: Sequence[Output],
    gold: Sequence[Output],
    rows: Rows,
    verdict: Verdict | None = None,
    set_aside: Sequence[Output] = (),
) -> str:
    """A run that is still going gives a `verdict` that says so."""
    sides = summary.sides
    logged = dict.fromkeys(name for row in rows for name in row if name not in _NOT_CHARTED)
    validation = _curves(rows, [n for n in logged if n.startswith("val/")], summary.best_step)
    training = [name for name in logged if not name.startswith("val/")]
    training.sort(key=lambda name: (name.partition("/")[0] != "loss", name == "lr"))
    select = summary.select or ("reward" if "reward" in validation else "agreement")
    gains = {f"reward/{name}": gain for name, gain in summary.component_gains.items()}
    samples = pick_samples(before, set_aside or after)
    shown = [output for sample in samples for output in sample if output]
    return render(
        "report.html.jinja",
        summary=summary,
        verdict=verdict or verdict_of(summary),
        tiles=[name for name in TILES + TILES_IF_ROOM if name in sides.get("after", ())][:4],
        sides=sides,
        metrics=labels.in_reading_order(name for side in sides.values() for name in side),
        gains={"reward": summary.gain, **gains} if summary.gain else gains,
        violins=_violins({"before": before, "after": after, "gold": gold}, summary.report_only),
        select=select,
        selecting=validation.pop(select, None),
        validation=validation,
        training=_curves(rows, training),
        histogram=summary.advantages and charts.histogram(summary.advantages),
        samples=samples,
        is_set_aside=bool(set_aside),
        sentence_rewards=dict.fromkeys(n for o in shown for s in o.sentences for n in s.scores),
        colour_scale=sample_display.colour_scale(shown),
    )


def pick_samples(
    before: Sequence[Output], after: Sequence[Output], count: int = SAMPLES
) -> list[AnswerPair]:
    """Prompts evenly spaced from the largest gain to the largest loss, for a fair selection."""
    earlier = {output.key: output for output in reversed(before)}
    first = {output.key: output for output in reversed(after)}
    samples = [AnswerPair(earlier.get(key), output) for key, output in first.items()]
    samples.sort(key=lambda pair: (pair.change or 0, finite(pair.after.reward) or 0), reverse=True)
    places = np.linspace(0, len(samples) - 1, min(count, len(samples)))
    return [samples[round(place)] for place in places]


def render(template: str, **values: Any) -> str:
    """Whatever a user or a model wrote is escaped, so that it stays text."""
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
        "counted": counted,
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


def _violins(
    sides: Mapping[str, Sequence[Output]], report_only: Sequence[str]
) -> dict[str, charts.Chart]:
    components = component_names(output for outputs in sides.values() for output in outputs)
    plots = {}
    has_one_trained = len(set(components) - set(report_only)) == 1  # Its plot equals the total's.
    for component in [None, *(c for c in components if c in report_only or not has_one_trained)]:
        scores = {
            side: [score for output in outputs if is_number(score := output.score(component))]
            for side, outputs in sides.items()
        }
        if groups := {side: values for side, values in scores.items() if values}:
            plots["reward" if component is None else f"reward/{component}"] = charts.violins(groups)
    return plots


def _curves(rows: Rows, names: Iterable[str], marked: int | None = None) -> dict[str, charts.Chart]:
    """A chart for each named metric that has numbers, by its name without `val/`."""
    return {
        name.removeprefix("val/"): charts.curves({"after": points}, marked)
        for name in names
        if (points := series(rows, name))
    }
