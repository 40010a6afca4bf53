"""The results of a run or an evaluation: computing, saving and loading them."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self, TypeVar

from upweight.data.records import Example, Picture
from upweight.data.rows import jsonable
from upweight.errors import UserError
from upweight.evaluation.breakdown import break_down
from upweight.evaluation.intervals import (
    Interval,
    change_interval,
    paired_changes,
    paired_gain,
    reward_interval,
)
from upweight.evaluation.lengths import length_findings, truncation_warnings
from upweight.evaluation.measures import Measured, answer_metrics
from upweight.evaluation.predicted_rating import predict_ratings
from upweight.evaluation.records import (
    Output,
    Rows,
    ScoredSentence,
    component_names,
    is_number,
    prompt_scores,
    score_range,
)
from upweight.evaluation.report import render_report
from upweight.evaluation.summary import FORMAT_VERSION, NO_REWARD, Summary
from upweight.evaluation.verdict import verdict_of
from upweight.evaluation.warnings import (
    failure_warnings,
    hacking_warnings,
    idle_rewards,
    lost_skills,
    training_warnings,
)
from upweight.rewards.base import Bounds
from upweight.runtime.files import atomic, json_line, write_text
from upweight.runtime.versions import read_versioned

Row = TypeVar("Row")
_NOTHING = Measured()
_OUTPUTS = ("before", "after", "gold", "set_aside")
_IF_SET = ("episode", "seen", "failed")
"""The fields of an output that are stored only where they are set."""


@dataclass(frozen=True, slots=True)
class Results:
    """The summary, answers and logged metrics of one run or evaluation."""

    summary: Summary
    before: list[Output] = field(default_factory=list)
    after: list[Output] = field(default_factory=list)
    gold: list[Output] = field(default_factory=list)
    rows: list[Mapping[str, Any]] = field(default_factory=list)
    """The rows of metrics.jsonl."""
    set_aside: list[Output] = field(default_factory=list)
    """The trained model's answers, where the starting model was kept and `after` is its."""

    def save(self, folder: Path) -> None:
        """Write the outputs, the report and, last of all, the summary that marks them complete."""
        for name in _OUTPUTS:
            path = folder / "outputs" / f"{name}.jsonl"
            if outputs := getattr(self, name):
                write_text(path, "".join(json_line(_stored(one, path.parent)) for one in outputs))
            else:  # A run that has gone on may hold an earlier one.
                path.unlink(missing_ok=True)
        if episodes := [json_line(output.episode) for output in self.after if output.episode]:
            write_text(folder / "outputs" / "episodes.jsonl", "".join(episodes))
        write_text(folder / "report.html", self.page())
        write_text(folder / "summary.json", json_line(self.summary.model_dump(), indent=2))

    def page(self) -> str:
        sides = self.before, self.after, self.gold
        return render_report(self.summary, *sides, self.rows, set_aside=self.set_aside)

    @classmethod
    def load(cls, folder: Path) -> Self:
        summary = _read_summary(folder / "summary.json")
        outputs = folder / "outputs"
        found = {
            name: _read_lines(outputs / f"{name}.jsonl", lambda row: _restored(row, outputs))
            for name in _OUTPUTS
        }
        return cls(summary, rows=_read_lines(folder / "metrics.jsonl", dict), **found)


def conclude(
    *,
    before: Sequence[Output] = (),
    after: Sequence[Output] = (),
    gold: Sequence[Output] = (),
    set_aside: Sequence[Output] = (),
    rows: Rows = (),
    logs: Sequence[Example] = (),
    measured_before: Measured = _NOTHING,
    measured_after: Measured = _NOTHING,
    report_only: Sequence[str] = (),
    text_metrics: Sequence[str] = (),
    gain_reason: str | None = None,
    warnings: Sequence[str] = (),
    truncated: tuple[int, int] = (0, 0),
    reward_bounds: Bounds | None = None,
    **summary_fields: Any,
) -> Results:
    """Measure the outputs, and give the verdict on them.

    `measured_before` and `measured_after` come from the measures that need the model itself.
    `logs` are the data from whose ratings, if it has any, the answers' ratings are predicted.
    `gain_reason` is used only if the outputs give no gain.
    `truncated` counts the cut-off answers that were scored, and those that were rewarded.
    """

    def spread(name: str | None, bounds: Bounds | None = None) -> Interval | None:
        bounds = score_range([*before, *after, *gold], bounds, name)
        return reward_interval(prompt_scores(after, name).values(), bounds)

    old, new = prompt_scores(before), prompt_scores(after)
    gain = paired_gain(before, after, bounds=reward_bounds)
    gains = {name: paired_gain(before, after, name) for name in component_names(after)}
    spreads = {"reward": spread(None, reward_bounds)} | {f"reward/{n}": spread(n) for n in gains}
    changes = {
        f"{name}_change": change_interval(paired_changes(measured_before.by_prompt[name], values))
        for name, values in measured_after.by_prompt.items()
        if name in measured_before.by_prompt
    }
    unseen = [output for output in after if not output.seen]
    seen = len(new) - len(prompt_scores(unseen))
    length_warnings, length_notes = length_findings(before, after)
    earlier, later = predict_ratings(logs, before, after)
    summary = Summary(
        before={
            **earlier.metrics,
            **answer_metrics(before, text_metrics),
            **measured_before.metrics,
        },
        after={**later.metrics, **answer_metrics(after, text_metrics), **measured_after.metrics},
        gold={**answer_metrics(gold)},
        gain=gain,
        gain_reason=None if gain else gain_reason or _why_no_gain(before, after),
        prompts=len(old.keys() & new.keys()) if gain else len({output.key for output in after}),
        seen_prompts=seen,
        unseen_gain=paired_gain(before, unseen, bounds=reward_bounds) if seen else None,
        agreement=measured_after.intervals.get("agreement"),
        predicted_rating=later.rating,
        predicted_rating_reason=later.reason,
        replay=later.replay,
        component_gains=_measured(gains),
        intervals=_measured(spreads | measured_after.intervals | changes),
        breakdown=break_down(before, after, text_metrics, reward_bounds),
        report_only=list(report_only),
        warnings=[
            *warnings,
            *failure_warnings(before, after),
            *length_warnings,
            *hacking_warnings(before, after, report_only, later.metrics | measured_after.metrics),
            *lost_skills(measured_before, measured_after, changes.get("skills_change")),
            *training_warnings(rows),
            *idle_rewards([*before, *after], rows, report_only),
            *truncation_warnings(after, rows, *truncated),
        ],
        **summary_fields,
    )
    summary.notes += length_notes
    summary.notes += _failure_notes(after)
    verdict = verdict_of(summary)
    summary.outcome, summary.verdict = verdict.outcome, str(verdict)
    return Results(summary, list(before), list(after), list(gold), list(rows), list(set_aside))


def _failure_notes(after: Sequence[Output]) -> Iterator[str]:
    if caused := [output for output in after if output.failed]:
        yield (
            f"The reward failed on {len(caused) / len(after):.1%} of answers because of what they "
            f"said, so they count as the worst score, {caused[0].reward:.3g}."
        )
    lost = sum(not is_number(one.reward) for one in after)
    if 0 < lost < len(after):
        yield f"The reward failed on {lost / len(after):.1%} of answers, which are left out."


def _measured(intervals: Mapping[str, Interval | None]) -> dict[str, Interval]:
    return {name: interval for name, interval in intervals.items() if interval is not None}


def _why_no_gain(before: Sequence[Output], after: Sequence[Output]) -> str:
    if not after:
        return "No answers were generated on held-out prompts."
    if not prompt_scores(after):
        return NO_REWARD
    if not before:
        return "There is no starting model to compare with."
    return "Fewer than two held-out prompts were scored both before and after. Hold out more."


def _stored(output: Output, folder: Path) -> Any:
    """As a row of JSON, with null for NaN. An image without a file is written into `folder`."""
    images = []
    for image in output.images:
        if (path := image.path) is None and image.content is not None:
            path = f"images/{image.digest}"
            if not (folder / path).exists():
                with atomic(folder / path) as partial:
                    partial.write_bytes(image.content)
        images.append({"digest": image.digest, "path": path, "name": image.name})
    row = asdict(output) | {"images": images}
    return jsonable({name: value for name, value in row.items() if value or name not in _IF_SET})


def _restored(row: Mapping[str, Any], folder: Path) -> Output:
    """Raises TypeError for a row of another form."""

    def picture(digest: str, path: str | None, name: str | None) -> Picture:
        return Picture(digest, path and str(folder.absolute() / path), name=name)

    fields = {**row}
    fields["sentences"] = tuple(ScoredSentence(**one) for one in fields.get("sentences", ()))
    fields["images"] = tuple(picture(**one) for one in fields.get("images", ()))
    return Output(**fields)


def _read_summary(path: Path) -> Summary:
    if not path.is_file():
        raise UserError(
            f"{path.parent} holds no summary.json. "
            "Name the --out folder of a finished `train` or `evaluate`."
        )
    stored = read_versioned(path, FORMAT_VERSION, "Evaluate the model again.")
    try:
        return Summary(**{key: stored[key] for key in stored if key in Summary.model_fields})
    except ValueError as error:
        raise UserError(f"Cannot read {path} ({error}). Evaluate the model again.") from error


def _read_lines(path: Path, parse: Callable[[Any], Row]) -> list[Row]:
    if not path.is_file():
        return []
    rows = []
    for number, line in enumerate(path.read_bytes().splitlines(), start=1):
        try:
            rows.append(parse(json.loads(line)))
        except (ValueError, TypeError) as error:
            raise UserError(
                f"Cannot read {path}, line {number} ({error}). Evaluate the model again."
            ) from error
    return rows
