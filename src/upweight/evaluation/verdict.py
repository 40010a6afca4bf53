"""Whether the model got better, in plain words."""

from dataclasses import dataclass

from upweight.evaluation.intervals import ENOUGH_PROMPTS, Interval
from upweight.evaluation.labels import number, span
from upweight.evaluation.summary import Outcome, Summary

_NO_GAIN = "No measurable gain"
LOSSES = {
    "weighted_nll": "weighted loss",
    "regression_loss": "regression loss",
    "loss": "loss",
    "perplexity": "perplexity",
}


@dataclass(frozen=True, slots=True)
class Verdict:
    """Whether training helped, as a headline and the evidence for it."""

    outcome: Outcome
    headline: str
    detail: str

    def __str__(self) -> str:
        return f"{self.headline}. {self.detail}"


def outcome_of(gain: Interval | None) -> Outcome:
    if gain is None:
        return "not_measured"
    return "gain" if gain.low > 0 else "loss" if gain.high < 0 else "no_measurable_gain"


def verdict_of(summary: Summary) -> Verdict:
    if summary.gain is None:
        return _without_gain(summary)
    if summary.best_step == 0:  # the same model twice: any difference is sampling noise
        reward = f"Its mean reward is {number(summary.before['reward'])} on {_prompts(summary)}."
        return Verdict("no_measurable_gain", _NO_GAIN, f"{_kept(summary)} {reward}")
    return _with_gain(summary, summary.gain)


def _with_gain(summary: Summary, gain: Interval) -> Verdict:
    outcome = outcome_of(gain)
    facts = (
        f"Mean reward went from {number(summary.before['reward'])} to "
        f"{number(summary.after['reward'])} on {_prompts(summary)}, a change of "
        f"{number(gain.mean, signed=True)} (95% interval {span(gain, signed=True)})."
    )
    if outcome == "gain" and summary.in_doubt:
        headline = "The reward rose, with warnings"
        meaning = "Read the warnings before trusting it."
    elif outcome == "no_measurable_gain":
        headline, meaning = _NO_GAIN, "The interval includes zero, so the change may be chance."
        if summary.prompts < ENOUGH_PROMPTS:
            meaning = "That is too few prompts to tell a gain from chance."
    else:
        headline = "The model got better" if outcome == "gain" else "The model got worse"
        meaning = "That is unlikely to be chance."
    return Verdict(outcome, headline, f"{facts} {meaning}")


def _without_gain(summary: Summary) -> Verdict:
    """Lead with what was measured, if anything, and say why the gain was not."""
    reason = (summary.gain_reason or "no reward was measured").rstrip(".")
    headline, sentences = "Reward gain not measured", [f"{reason[0].upper()}{reason[1:]}."]
    if estimate := _accuracy(summary) or _teacher_kl(summary) or _mean_reward(summary):
        headline, evidence = estimate
        sentences = [evidence, "Reward gain was not measured.", *sentences]
    if closing := _kept(summary) if summary.best_step == 0 else _fit(summary):
        sentences.append(closing)
    return Verdict("not_measured", headline, " ".join(sentences))


def _accuracy(summary: Summary) -> tuple[str, str] | None:
    if (accuracy := summary.intervals.get("accuracy")) is None:
        return None
    relation = "above" if accuracy.low > 0.5 else "not measurably above"
    evidence = f"Its 95% interval is {span(accuracy, 'accuracy')}, which is {relation} chance."
    if (longer := summary.after.get("longer_wins")) is not None:
        evidence += f" Always picking the longer answer gets {longer:.1%}."
    return f"Held-out preference accuracy is {accuracy.mean:.1%}", evidence


def _teacher_kl(summary: Summary) -> tuple[str, str] | None:
    if (change := summary.intervals.get("teacher_kl_change")) is None:
        return None
    moved = "fell" if change.high < 0 else "rose" if change.low > 0 else "did not measurably change"
    old, new = (number(side["teacher_kl"]) for side in (summary.before, summary.after))
    return f"Held-out KL to the teacher {moved}", (
        f"It went from {old} to {new} nats a token, a change of "
        f"{number(change.mean, signed=True)} (95% interval {span(change, signed=True)})."
    )


def _mean_reward(summary: Summary) -> tuple[str, str] | None:
    if (reward := summary.intervals.get("reward")) is None:
        return None
    evidence = f"Its 95% interval is {span(reward)}, on {_prompts(summary)}."
    return f"Mean reward is {number(reward.mean)}", evidence


def _fit(summary: Summary) -> str | None:
    for name, words in LOSSES.items():
        old, new = summary.before.get(name), summary.after.get(name)
        if old is not None and new is not None:
            return (
                f"On the data's own answers, {words} went from {number(old)} to {number(new)}. "
                "That shows how well the model fits them, not whether its answers are better."
            )
    return None


def _kept(summary: Summary) -> str:
    metric = f"validation {summary.select}" if summary.select else "validation"
    return f"Training never beat the starting model on {metric}, so the starting model was kept."


def _prompts(summary: Summary) -> str:
    """`evaluate` cannot know whether its prompts were held out, so it does not say so."""
    return f"{summary.prompts:,} {'held-out prompts' if summary.method else 'prompts'}"
