"""Printing a summary's metrics, verdict and warnings."""

import logging
import shlex
from collections.abc import Mapping, Sequence

from upweight.data.records import as_messages
from upweight.evaluation.labels import MISSING, SIDES, change, in_reading_order, label, number, span
from upweight.evaluation.records import Output
from upweight.evaluation.report import pick_samples
from upweight.evaluation.results import Results
from upweight.evaluation.summary import Summary
from upweight.run import Run
from upweight.settings.judges import PERSON

_SHOWN_ANSWERS, _SHOWN_CHARACTERS = 3, 160
_PER_STAGE = ("accuracy", "num_fail", "bleu", "bleu_1", "bleu_4", "rouge_l", "meteor")

log = logging.getLogger(__name__)


def announce(results: Results) -> None:
    summary = results.summary
    sides, after = summary.sides, summary.sides.get("after", {})
    names = [name for name in in_reading_order(after) if name != "failed" or after[name]]
    if names:
        rows = [[label(n), *(number(side.get(n), n) for side in sides.values())] for n in names]
        log.info("\n%s\n", _table([["", *(SIDES[side] for side in sides)], *rows], names=1))
    if summary.breakdown:
        log.info("%s\n", _by_category(summary))
    if _needs_reading(results) or results.set_aside:
        trained = results.set_aside or results.after
        for old, new in pick_samples(results.before, trained, _SHOWN_ANSWERS):
            log.info("%s\n", _side_by_side(old or new, new))
    announce_spending(summary.spent)
    for line in (summary.verdict, *summary.notes):
        log.info("%s", line)
    for warning in summary.warnings:
        log.warning("%s", warning)


def offer_comparison(run: Run, results: Results) -> None:
    if _needs_reading(results):
        command = f"upweight compare {shlex.quote(str(run))} --judge"
        log.info(
            "\nTo find out whether the new answers are better, compare them blind with the old:\n"
            "  %s %s       you pick the better of each two\n"
            "  %s URL      a model on a server does; or hf:MODEL for a local one",
            *(command, PERSON, command),
        )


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


def _needs_reading(results: Results) -> bool:
    """Whether there are two models' answers, and no reward to say which are better."""
    summary = results.summary
    is_unscored = summary.after["reward"] is None and summary.best_step != 0
    return is_unscored and bool(results.before and results.after)


def _side_by_side(before: Output, after: Output) -> str:
    asked = as_messages(after.prompt)[-1]["content"]
    texts = {"Prompt": asked, "Before": before.completion, "After": after.completion}
    return "\n".join(f"{name:<7} {_shortened(str(text))}" for name, text in texts.items())


def _shortened(text: str) -> str:
    line = " ".join(text.split()) or "(empty)"
    return line if len(line) <= _SHOWN_CHARACTERS else f"{line[:_SHOWN_CHARACTERS]}..."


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
