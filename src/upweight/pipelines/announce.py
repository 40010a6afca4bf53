"""Telling the user what was found."""

import logging

from upweight.evaluation.labels import in_reading_order, label, number
from upweight.evaluation.summary import Summary

log = logging.getLogger(__name__)


def announce(summary: Summary) -> None:
    sides = {"before": summary.before, "after": summary.after, "gold": summary.gold}
    sides = {side: figures for side, figures in sides.items() if set(figures.values()) - {None}}
    names = [
        name
        for name in in_reading_order(summary.after)
        if summary.after[name] is not None and (name != "failed" or summary.after[name])
    ]
    if names:
        width = max(len(label(name)) for name in names)
        lines = [" " * width + "".join(f"{side:>10}" for side in sides)]
        for name in names:
            cells = (f"{number(figures.get(name), name):>10}" for figures in sides.values())
            lines.append(f"{label(name):<{width}}{''.join(cells)}")
        log.info("\n%s\n", "\n".join(lines))
    for line in (summary.verdict, *summary.notes):
        log.info("%s", line)
    for warning in summary.warnings:
        log.warning("%s", warning)
