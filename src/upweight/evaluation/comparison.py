"""Several runs side by side, each paired with the first on the prompts that they share."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from upweight.evaluation.intervals import Interval, paired_changes, paired_gain
from upweight.evaluation.labels import in_reading_order
from upweight.evaluation.records import (
    component_names,
    failures_as,
    is_number,
    prompt_scores,
    scored_alike,
)
from upweight.evaluation.results import Results
from upweight.evaluation.warnings import failure_warnings
from upweight.evaluation.win_rate import WinRate
from upweight.runtime.terminal import counted

SCORE_TOLERANCE = 0.02
"""Batching and half precision change a classifier's score by up to this much."""


@dataclass(frozen=True, slots=True)
class ComparedRun:
    """One run in a comparison, with its differences from the first run."""

    name: str
    results: Results
    difference: Interval | None = None
    """This run's reward minus the first run's."""
    component_differences: dict[str, Interval] = field(default_factory=dict)
    shared_prompts: int | None = None
    note: str | None = None
    """Why there is no difference, or what to bear in mind about it."""
    win_rate: WinRate | None = None
    """How a judge rates its answers against the first run's."""


@dataclass(frozen=True, slots=True)
class Comparison:
    """Several runs side by side. `upweight.compare` returns this."""

    runs: list[ComparedRun]
    judge: str | None = None

    @property
    def metrics(self) -> list[str]:
        """The names of the final metrics that at least one run has."""
        finals = (run.results.summary.sides.get("after", ()) for run in self.runs)
        return in_reading_order(name for after in finals for name in after)

    @property
    def components(self) -> list[str]:
        return list(dict.fromkeys(name for run in self.runs for name in run.component_differences))


def side_by_side(runs: Mapping[str, Results]) -> Comparison:
    (first_name, first), *others = runs.items()
    paired = [_against(first, name, results) for name, results in others]
    return Comparison([ComparedRun(first_name, first), *paired])


def _against(first: Results, name: str, run: Results) -> ComparedRun:
    # Each run found its own worst score, and a failure must cost both the same.
    rewards = (output.reward for output in (*first.after, *run.after))
    worst = min(filter(is_number, rewards), default=0.0)
    theirs = failures_as(first.after, worst)
    ours = scored_alike(theirs, failures_as(run.after, worst))
    old, new = prompt_scores(theirs), prompt_scores(ours)
    changes = paired_changes(old, new)
    obstacle = None
    if not old or not new:
        obstacle = f"{'it' if old else 'the first run'} has no scored answers"
    elif not _same_reward(first, run):
        obstacle = "its reward is not the first run's"
    elif len(changes) < 2:
        obstacle = "it shares fewer than two scored prompts with the first run"
    if obstacle:
        remedy = "Run `upweight evaluate` on both models with the same --data and --reward."
        return ComparedRun(name, run, note=f"Not paired, because {obstacle}. {remedy}")

    gains = {c: paired_gain(theirs, ours, c) for c in component_names(run.after)}
    return ComparedRun(
        name,
        run,
        difference=paired_gain(theirs, ours),
        component_differences={c: gain for c, gain in gains.items() if gain and len(gains) > 1},
        shared_prompts=len(changes),
        note=_caveats(first, run, len(changes), len(old.keys() | new.keys())),
    )


def _same_reward(first: Results, second: Results) -> bool:
    """Whether the runs name the same rewards, and gave identical answers the same scores."""
    declared = {run.summary.scored_by for run in (first, second)} - {None}
    if len(declared) > 1 or _trained_on(first) != _trained_on(second):
        return False
    old, new = _scores_by_text(first), _scores_by_text(second)
    agreements = [
        math.isclose(old[key], new[key], rel_tol=SCORE_TOLERANCE, abs_tol=SCORE_TOLERANCE)
        for key in old.keys() & new.keys()
    ]
    return sum(agreements) >= len(agreements) / 2


def _trained_on(run: Results) -> set[str]:
    return set(component_names(run.after)) - set(run.summary.report_only)


def _scores_by_text(run: Results) -> dict[tuple[str, str], float]:
    outputs = (*run.before, *run.after, *run.gold)
    return {
        (o.key, o.completion): o.reward for o in outputs if is_number(o.reward) and not o.failed
    }


def _caveats(first: Results, run: Results, shared: int, total: int) -> str | None:
    caveats = list(failure_warnings(first.after, run.after))
    if shared < total:
        prompts = counted(total, "prompt")
        caveats.append(f"Paired on the {shared:,} of {prompts} that both runs scored.")
    ours, theirs = run.summary.decoding, first.summary.decoding
    if ours and theirs and ours != theirs:
        caveats.append(f"Decoded differently from the first run ({ours} against {theirs}).")
    return " ".join(caveats) or None
