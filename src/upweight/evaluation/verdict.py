"""Whether the model got better, in plain words."""

from dataclasses import dataclass

from upweight.evaluation.intervals import ENOUGH_PROMPTS, Interval
from upweight.evaluation.labels import label, number, span
from upweight.evaluation.summary import Outcome, Summary

LOSSES = {"weighted_nll": "weighted loss", "loss": "loss", "perplexity": "perplexity"}


@dataclass(frozen=True, slots=True)
class Verdict:
    outcome: Outcome
    headline: str
    detail: str

    def __str__(self) -> str:
        return f"{self.headline}. {self.detail}"


def outcome_of(gain: Interval | None) -> Outcome:
    if gain is None:
        return "not_measured"
    return "gain" if gain.low > 0 else "loss" if gain.high < 0 else "no_measurable_gain"


def judge(summary: Summary) -> Verdict:
    if summary.gain is None:
        return _without_gain(summary)
    if summary.best_step == 0:  # the same model twice: any difference is sampling noise
        reward = f"Its mean reward is {number(summary.before['reward'])} on {_prompts(summary)}."
        return Verdict("no_measurable_gain", "No measurable gain", f"{_kept(summary)} {reward}")
    return _with_gain(summary, summary.gain)


def _with_gain(summary: Summary, gain: Interval) -> Verdict:
    outcome = outcome_of(gain)
    facts = (
        f"Mean reward went from {number(summary.before['reward'])} to "
        f"{number(summary.after['reward'])} on {_prompts(summary)}, a change of "
        f"{number(gain.mean, signed=True)} (95% interval {span(gain, signed=True)})."
    )
    if outcome == "gain" and summary.warnings:
        advice = "That is more than chance explains, but the reward may have been gamed."
        return Verdict(outcome, "The reward rose, with warnings", f"{facts} {advice}")
    if outcome == "gain":
        return Verdict(outcome, "The model got better", f"{facts} Chance does not explain that.")
    if outcome == "loss":
        return Verdict(outcome, "The model got worse", f"{facts} Chance does not explain that.")
    advice = "The interval includes zero, so the change may be chance."
    if summary.prompts < ENOUGH_PROMPTS:
        advice = "That is too few prompts to tell a gain from chance; hold out more."
    return Verdict(outcome, "No measurable gain", f"{facts} {advice}")


def _without_gain(summary: Summary) -> Verdict:
    reason = (summary.gain_reason or "no reward was measured").rstrip(".")
    sentences = [f"{reason[0].upper()}{reason[1:]}."]
    if summary.best_step == 0:
        sentences.append(_kept(summary))
    sentences += [_estimate(summary, name, value) for name, value in summary.intervals.items()]
    if summary.best_step != 0 and (fit := _fit(summary)):
        sentences.append(fit)
    return Verdict("not_measured", "Reward gain not measured", " ".join(sentences))


def _estimate(summary: Summary, name: str, interval: Interval) -> str:
    sentence = (
        f"Held-out {label(name).lower()} is {number(interval.mean, name)} "
        f"(95% interval {span(interval, name)})"
    )
    if name != "accuracy":
        return f"{sentence}."
    sentence += ", above chance" if interval.low > 0.5 else ", not measurably above chance"
    if (longer := summary.after.get("longer_wins")) is not None:
        sentence += f"; always picking the longer answer gets {number(longer, name)}"
    return f"{sentence}."


def _fit(summary: Summary) -> str | None:
    for name, words in LOSSES.items():
        old, new = summary.before.get(name), summary.after.get(name)
        if old is not None and new is not None:
            return (
                f"Held-out {words} went from {number(old)} to {number(new)}. That shows how well "
                "the model fits the data, not whether its own answers are better."
            )
    return None


def _kept(summary: Summary) -> str:
    figure = f"validation {summary.select}" if summary.select else "validation"
    return f"Training never beat the starting model on {figure}, so the starting model was kept."


def _prompts(summary: Summary) -> str:
    return f"{summary.prompts:,} held-out prompts"
