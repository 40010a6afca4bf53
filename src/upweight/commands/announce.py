"""Printing a summary's metrics, verdict and warnings."""

import logging
from collections.abc import Mapping, Sequence

from upweight.evaluation.labels import MISSING, change, in_reading_order, label, number, span
from upweight.evaluation.summary import Summary

_PER_STAGE = ("accuracy", "num_fail", "bleu", "bleu_1", "bleu_4", "rouge_l", "meteor")

log = logging.getLogger(__name__)


def announce(summary: Summary) -> None:
    sides = {"before": summary.before, "after": summary.after, "gold": summary.gold}
    sides = {side: metrics for side, metrics in sides.items() if set(metrics.values()) - {None}}
    names = [
        name
        for name in in_reading_order(summary.after)
        if summary.after[name] is not None and (name != "failed" or summary.after[name])
    ]
    if names:
        rows = [[label(n), *(number(side.get(n), n) for side in sides.values())] for n in names]
        log.info("\n%s\n", _table([["", *sides], *rows], names=1))
    if summary.breakdown:
        log.info("%s\n", _by_category(summary))
    announce_spending(summary.spent)
    for line in (summary.verdict, *summary.notes):
        log.info("%s", line)
    for warning in summary.warnings:
        log.warning("%s", warning)


def announce_spending(by_reward: Mapping[str, Mapping[str, int]]) -> None:
    for name, spent in by_reward.items():
        log.info("Reward %s: %s.", name, ", ".join(f"{k} {count:,}" for k, count in spent.items()))


def announce_stages(summaries: Mapping[str, Summary]) -> None:
    """Each stage's rewards and metrics, on its own held-out prompts."""
    rows = [["stage", "metric", "prompts", "before", "after", "change (95% interval)"]]
    for stage, summary in summaries.items():
        before, after = summary.before, summary.after
        names = [name for name in after if name.startswith("reward/") or name in _PER_STAGE]
        for place, name in enumerate(names or [name for name in after if name == "perplexity"]):
            opening = ["" if place else stage, label(name), str(summary.prompts or MISSING)]
            gain = summary.component_gains.get(name.partition("/")[2])
            metrics = [number(before.get(name), name), number(after[name], name)]
            rows.append([*opening, *metrics, change(gain) if gain else ""])
    if rows[1:]:
        log.info("\n%s", _table(rows))


def _by_category(summary: Summary) -> str:
    name = summary.leading_metric
    rows = [[f"{label(name)} by", "", "prompts", "before", "after", "95% interval"]]
    for category in summary.breakdown:
        metrics = [number(side.get(name), name) for side in (category.before, category.after)]
        interval = span(category.interval) if category.interval else ""
        rows.append([category.column, category.value, str(category.prompts), *metrics, interval])
    return _table(rows)


def _table(rows: Sequence[Sequence[str]], names: int = 2) -> str:
    """The first `names` columns are aligned left, and the numbers after them right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join(f"{cell:{'<' if n < names else '>'}{widths[n]}}" for n, cell in enumerate(row))
        for row in rows
    )
    return "\n".join(line.rstrip() for line in lines)
