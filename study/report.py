"""The study's tables, as Markdown."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean

from study import design
from study.estimates import Pooled, pooled
from study.plot import draw
from study.stages import Outcome
from study.trials import Trial
from upweight.evaluation.intervals import Interval
from upweight.runtime.files import write_text

_MORE_REWARD = 1.25


def write_report(outcome: Outcome, folder: Path) -> None:
    final = {
        variant: {name: pooled(trials, "test") for name, trials in by_entry.items()}
        for variant, by_entry in outcome.final.items()
    }
    parts = [
        f"Finalists: {', '.join(outcome.finalists)}.",
        "### Targets",
        _table(["Task", "Target", "Gains", "Difference", "KL", "Met"], list(_targets(final))),
        "### Finalists, on the test prompts",
        _finals(outcome.final, final),
    ]
    for variant, by_entry in outcome.screened.items():
        parts += [f"### Screen: {variant}", _screen(by_entry)]
    write_text(folder / "study.md", "\n\n".join(parts) + "\n")
    draw(outcome.screened, final, folder / "study.png")
    print(f"Wrote {folder / 'study.md'} and {folder / 'study.png'}.")


def standing(difference: Interval) -> str:
    return "win" if difference.low > 0 else "loss" if difference.high < 0 else "tie"


def _targets(final: Mapping[str, Mapping[str, Pooled]]) -> Iterator[list[str]]:
    for variant, found in final.items():
        for ours, theirs in ((design.DEFAULT, design.PUBLISHED), (design.FEW_CALLS, design.PPO)):
            if ours not in found:
                continue
            new, old = found[ours], found[theirs]
            if ours == design.DEFAULT:
                target = "The default gains 25% more than `a_lol`, at no greater KL"
                is_met = (
                    new.gain.mean >= _MORE_REWARD * old.gain.mean and new.kl.mean <= old.kl.mean
                )
            else:
                target = f"Rounds match PPO, on {new.reward_calls} calls for {old.reward_calls}"
                is_met = new.gain.mean >= old.gain.mean
            yield [
                variant,
                target,
                f"{new.gain.mean:.3f}, {old.gain.mean:.3f}",
                _interval(new.against(old)),
                f"{new.kl.mean:.2f}, {old.kl.mean:.2f}",
                "Yes" if is_met else "No",
            ]


def _finals(
    trials: Mapping[str, Mapping[str, Sequence[Trial]]], final: Mapping[str, Mapping[str, Pooled]]
) -> str:
    rows = []
    for variant, found in final.items():
        for place, name in enumerate(sorted(found, key=lambda name: -found[name].gain.mean)):
            one, is_base = found[name], name == design.PUBLISHED
            versus = "" if is_base else standing(one.against(found[design.PUBLISHED]))
            lead = ["" if place else variant, name, _rate(trials[variant][name][0])]
            rows.append([*lead, *_figures(one), versus])
    return _table(["Task", "Method", "lr", *_FIGURES, "Against `a_lol`"], rows)


def _screen(by_entry: Mapping[str, Sequence[Trial]]) -> str:
    chosen = sorted((trials[0] for trials in by_entry.values()), key=Trial.merit, reverse=True)
    rows = [
        [trial.entry.name, _rate(trial), f"{trial.merit():.2f}", *_figures(pooled([trial], "val"))]
        for trial in chosen
    ]
    before = fmean(trial.measurement("val").distinct_2_before for trial in chosen)
    table = _table(["Method", "lr", "Merit", *_FIGURES], rows)
    return f"{table}\n\nThe starting model's distinct-2 is {before:.2f}."


_FIGURES = ("Reward", "Gain", "KL", "Distinct-2", "Untrained", "Calls", "Seconds")


def _figures(found: Pooled) -> list[str]:
    return [
        f"{found.reward:.3f}",
        _interval(found.gain),
        f"{found.kl.mean:.2f}",
        f"{found.distinct_2:.2f}",
        f"{found.untrained_gain:+.3f}",
        str(found.reward_calls),
        f"{found.seconds:.0f}",
    ]


def _rate(trial: Trial) -> str:
    return "its own" if trial.lr is None else f"{trial.lr:g}"


def _interval(found: Interval) -> str:
    return f"{found.mean:+.3f} ({found.low:.3f} to {found.high:.3f})"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])
