"""Chooses what report.html shows."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from upweight.evaluation import charts, exhibits
from upweight.evaluation.intervals import Interval
from upweight.evaluation.labels import in_reading_order
from upweight.evaluation.pages import render
from upweight.evaluation.records import Output, component_names, is_number
from upweight.evaluation.summary import Summary
from upweight.evaluation.verdict import judge

SAMPLES = 8
TILES = ("reward", "accuracy", "longer_wins", "weighted_nll", "perplexity", "kl", "length")
TILES_IF_ROOM = ("distinct_2", "stop_rate")

Rows = Sequence[Mapping[str, Any]]


class Sample(NamedTuple):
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
) -> str:
    sides = {"before": summary.before, "after": summary.after, "gold": summary.gold}
    sides = {side: figures for side, figures in sides.items() if _measured(figures)}
    validation = _curves(rows, [name for name in _names(rows) if name.startswith("val/")], summary)
    samples = pick_samples(before, after)
    shown = [output for sample in samples for output in sample if output]
    return render(
        "report.html.jinja",
        summary=summary,
        verdict=judge(summary),
        tiles=[name for name in TILES + TILES_IF_ROOM if name in _measured(summary.after)][:4],
        sides=sides,
        figures=in_reading_order(name for side in sides.values() for name in _measured(side)),
        gains=_gains(summary),
        violins=_violins({"before": before, "after": after, "gold": gold}),
        selecting=validation.pop(summary.select or "reward", None),
        validation=validation,
        training=_curves(rows, _training_names(rows), summary),
        histogram=summary.advantages and charts.histogram(summary.advantages),
        samples=samples,
        sentence_rewards=dict.fromkeys(n for o in shown for s in o.sentences for n in s.scores),
        full_colour=exhibits.full_colour(shown),
    )


def series(rows: Rows, name: str) -> charts.Series:
    return [(row["step"], row[name]) for row in rows if is_number(row.get(name))]


def pick_samples(before: Sequence[Output], after: Sequence[Output]) -> list[Sample]:
    """First answers, evenly spaced from the best result to the worst, so that none flatters."""
    earlier = {output.key: output for output in reversed(before)}
    first = {output.key: output for output in reversed(after)}
    samples = [Sample(earlier.get(key), output) for key, output in first.items()]
    samples.sort(key=_result, reverse=True)
    places = np.linspace(0, len(samples) - 1, min(SAMPLES, len(samples)))
    return [samples[round(place)] for place in places]


def _result(sample: Sample) -> tuple[float, float]:
    return sample.change or 0, sample.after.reward if is_number(sample.after.reward) else 0


def _measured(figures: Mapping[str, float | None]) -> list[str]:
    return [name for name, value in figures.items() if value is not None]


def _gains(summary: Summary) -> dict[str, Interval]:
    gains = {f"reward/{name}": gain for name, gain in summary.component_gains.items()}
    return {"reward": summary.gain, **gains} if summary.gain else gains


def _violins(sides: Mapping[str, Sequence[Output]]) -> dict[str, charts.Chart]:
    components = component_names(output for outputs in sides.values() for output in outputs)
    plots = {}
    for component in [None, *components] if len(components) > 1 else [None]:
        scores = {
            side: [score for output in outputs if is_number(score := output.score(component))]
            for side, outputs in sides.items()
        }
        if groups := {side: values for side, values in scores.items() if values}:
            plots["reward" if component is None else f"reward/{component}"] = charts.violins(groups)
    return plots


def _names(rows: Rows) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def _training_names(rows: Rows) -> list[str]:
    names = [name for name in _names(rows) if name not in ("step", "seconds")]
    updates = [name for name in names if not name.startswith("val/")]
    return sorted(updates, key=lambda name: (name.partition("/")[0] != "loss", name == "lr"))


def _curves(rows: Rows, names: Iterable[str], summary: Summary) -> dict[str, charts.Chart]:
    """A chart for each named figure that has numbers, by its name without `val/`."""
    plots = {}
    for name in names:
        if points := series(rows, name):
            kept = summary.best_step if name.startswith("val/") else None
            plots[name.removeprefix("val/")] = charts.curves({"after": points}, kept)
    return plots
