"""Whether the model got better, in plain words."""

from dataclasses import dataclass, replace

from upweight.evaluation.agreement import CHANCE
from upweight.evaluation.intervals import ENOUGH_PROMPTS, Interval
from upweight.evaluation.labels import in_a_sentence, number, span
from upweight.evaluation.summary import NO_REWARD, Outcome, PredictedRating, Replay, Summary
from upweight.runtime.terminal import counted, inflected

_NO_GAIN = "No measurable gain"
_NO_SIGN = "No sign that the model learned from the ratings"
_NOT_MEASURED = "Reward gain not measured"
_CANNOT_SHOW = "The ratings cannot show whether the new answers are better"
_LOSSES = ("weighted_nll", "regression_loss", "loss", "perplexity")


@dataclass(frozen=True, slots=True)
class Verdict:
    """Whether training helped, as a headline and the evidence for it."""

    outcome: Outcome
    headline: str
    detail: str

    def __str__(self) -> str:
        return f"{self.headline}. {self.detail}"


def outcome_of(gain: Interval | None, chance: float = 0) -> Outcome:
    if gain is None:
        return "not_measured"
    return "gain" if gain.low > chance else "loss" if gain.high < chance else "no_measurable_gain"


def verdict_of(summary: Summary) -> Verdict:
    if reason := summary.set_aside_reason:
        detail = f"{reason} So the starting model was kept. Try a lower --lr, or --method sft."
        return Verdict("not_measured", "Training made the answers worse", detail)
    if summary.gain is None and summary.predicted_rating and summary.best_step != 0:
        return _by_prediction(summary, summary.predicted_rating)
    if summary.gain is None:
        found = _by_ratings(summary, summary.agreement) if summary.agreement else _no_gain(summary)
        if not (reason := summary.predicted_rating_reason):
            return found
        if found.headline == _NOT_MEASURED and summary.best_step != 0:
            if summary.replay and (replayed := _by_replay(summary, summary.replay)):
                return replace(replayed, detail=f"{replayed.detail} {reason}")
            advice = _sentence(summary.gain_reason or NO_REWARD)
            return Verdict("not_measured", _CANNOT_SHOW, f"{reason} {advice}")
        return replace(found, detail=f"{found.detail} {reason}")
    if summary.best_step == 0:  # the same model twice: any difference is sampling noise
        reward = f"Its mean reward is {number(summary.before['reward'])} on {_prompts(summary)}."
        return Verdict("no_measurable_gain", _NO_GAIN, f"{_kept(summary)} {reward}")
    return _with_gain(summary, summary.gain)


def _with_gain(summary: Summary, gain: Interval) -> Verdict:
    outcome = outcome_of(gain)
    facts = (
        f"Mean reward went from {number(summary.before['reward'])} to "
        f"{number(summary.after['reward'])} on {_prompts(summary)}, a change of {_change(gain)}."
    )
    if summary.is_win_rate:
        low, high = (min(max(CHANCE + end, 0), 1) for end in (gain.low, gain.high))
        facts = (
            f"Its win rate against the {'starting model' if summary.method else 'reference'} is "
            f"{CHANCE + gain.mean:.0%} on {_prompts(summary)} (95% interval {low:.0%} to "
            f"{high:.0%}), where a tie counts half."
        )
    if outcome == "gain" and summary.seen_prompts and outcome_of(summary.unseen_gain) != "gain":
        outcome, headline = "no_measurable_gain", "No measurable gain on new prompts"
        were = inflected(summary.seen_prompts, "was", "were")
        meaning = (
            f"But {summary.seen_prompts:,} of them {were} in the training data, "
            "so the model may only have memorised the answers."
        )
        if summary.unseen_gain:
            meaning += f" On the others the change is {_change(summary.unseen_gain)}."
    elif outcome == "gain" and summary.in_doubt:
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


def _by_prediction(summary: Summary, rating: PredictedRating) -> Verdict:
    """Nobody has rated the new answers, so this is never a gain."""
    headline = {
        "gain": "The new answers are likely to be rated higher than the logged ones",
        "loss": "The new answers are likely to be rated lower than the logged ones",
        "no_measurable_gain": "The new answers are likely to be rated about as the logged ones",
    }[outcome_of(Interval(rating.after, rating.low, rating.high), rating.logged)]
    detail = (
        f"The logged answers got a mean rating of {rating.logged:.2f}. The model's answers to "
        f"{_prompts(summary)} are predicted to get {rating.after:.2f} (95% interval "
        f"{rating.low:.2f} to {rating.high:.2f}).{_beside_start(summary, rating)} That is an "
        "estimate from how answers with like words were rated, and cannot see a mistake of a kind "
        "that the logs lack."
    )
    if summary.agreement and outcome_of(summary.agreement, CHANCE) != "no_measurable_gain":
        detail += f" {_agreed(summary, summary.agreement)}"
    return Verdict("not_measured", headline, detail)


def _by_replay(summary: Summary, replay: Replay) -> Verdict | None:
    outcome = outcome_of(Interval(replay.rating, replay.low, replay.high), replay.by_length)
    if outcome == "no_measurable_gain":
        return None
    side = "higher" if outcome == "gain" else "lower"
    detail = (
        f"For {replay.prompts} of {_prompts(summary)}, it wrote the logged answer word for word. "
        f"Those got a mean rating of {replay.rating:.2f}, where others of their length got "
        f"{replay.by_length:.2f}, which is beyond chance. That says nothing of its other answers."
    )
    return Verdict("not_measured", f"The model writes answers that were rated {side}", detail)


def _beside_start(summary: Summary, rating: PredictedRating) -> str:
    if not (change := rating.change):
        return ""
    relation = {"gain": "lower", "loss": "higher", "no_measurable_gain": "not measurably different"}
    return (
        f" The {'starting model' if summary.method else 'reference'}'s are predicted to get "
        f"{rating.after - change.mean:.2f}, which is {relation[outcome_of(change)]} (the change "
        f"is {change.low:+.2f} to {change.high:+.2f})."
    )


def _by_ratings(summary: Summary, agreement: Interval) -> Verdict:
    """Agreement is measured on logged answers and not the model's own, so it is never a gain."""
    if summary.best_step == 0:
        return Verdict("not_measured", _NO_SIGN, _kept(summary) + _longer(summary))
    headline = {
        "gain": "The model learned what the ratings prefer",
        "loss": "The model moved against the ratings",
        "no_measurable_gain": _NO_SIGN,
    }[outcome_of(agreement, CHANCE)]
    if agreement.high - agreement.low == 1:
        headline = "The ratings cannot show what the model learned"
    reason = summary.gain_reason
    if reason in (None, NO_REWARD):
        reason = "This does not yet show that the model's own answers are better."
    return Verdict("not_measured", headline, f"{_agreed(summary, agreement)} {_sentence(reason)}")


def _agreed(summary: Summary, agreement: Interval) -> str:
    if agreement.high - agreement.low == 1:
        detail = "The held-out ratings are too few, or follow length too closely, to tell."
        return detail + _longer(summary)
    meaning = {"gain": "more", "loss": "less", "no_measurable_gain": "not measurably more"}
    return (
        f"Of two held-out answers, training favoured the better rated one {agreement.mean:.0%} "
        f"of the time (95% interval {agreement.low:.0%} to {agreement.high:.0%}), with the effect "
        f"of length removed. That is {meaning[outcome_of(agreement, CHANCE)]} than chance (50%)."
    ) + _longer(summary)


def _longer(summary: Summary) -> str:
    if (share := summary.after.get("longer_wins")) is None:
        return ""
    return f" Always picking the longer answer would be right {share:.0%} of the time."


def _no_gain(summary: Summary) -> Verdict:
    """Lead with what was measured, if anything, and say why the gain was not."""
    headline = _NOT_MEASURED
    sentences = [_sentence(summary.gain_reason or "no reward was measured")]
    if found := _accuracy(summary) or _teacher_kl(summary) or _mean_reward(summary):
        headline, evidence = found
        sentences = [evidence, "Reward gain was not measured.", *sentences]
    if closing := _kept(summary) if summary.best_step == 0 else _fit(summary):
        sentences.append(closing)
    return Verdict("not_measured", headline, " ".join(sentences))


def _accuracy(summary: Summary) -> tuple[str, str] | None:
    if (accuracy := summary.intervals.get("accuracy")) is None:
        return None
    relation = "above" if accuracy.low > CHANCE else "not measurably above"
    evidence = f"Its 95% interval is {span(accuracy, 'accuracy')}, which is {relation} chance."
    if (longer := summary.after.get("longer_wins")) is not None:
        evidence += f" Always picking the longer answer gets {longer:.1%}."
    return f"Held-out preference accuracy is {accuracy.mean:.1%}", evidence


def _teacher_kl(summary: Summary) -> tuple[str, str] | None:
    if (change := summary.intervals.get("teacher_kl_change")) is None:
        return None
    headline = {
        "loss": "The model moved closer to its teacher",
        "gain": "The model moved away from its teacher",
        "no_measurable_gain": "The model is not measurably closer to its teacher",
    }[outcome_of(change)]
    old, new = (number(side["teacher_kl"]) for side in (summary.before, summary.after))
    return headline, (
        f"On held-out prompts, its KL to the teacher (0 if they write alike) went from {old} to "
        f"{new} a token, a change of {_change(change)}."
    )


def _mean_reward(summary: Summary) -> tuple[str, str] | None:
    if (reward := summary.intervals.get("reward")) is None:
        return None
    evidence = f"Its 95% interval is {span(reward)}, on {_prompts(summary)}."
    return f"Mean reward is {number(reward.mean)}", evidence


def _fit(summary: Summary) -> str | None:
    for name in _LOSSES:
        words = name if name == "perplexity" else "the loss"
        old, new = summary.before.get(name), summary.after.get(name)
        if old is not None and new is not None:
            return (
                f"On the data's own answers, {words} went from {number(old)} to {number(new)}. "
                "Lower means that the model fits them better, not that its answers are better."
            )
    return None


def _kept(summary: Summary) -> str:
    if summary.select == "agreement":
        return (
            "No checkpoint agreed well enough with the validation ratings, "
            "so the starting model was kept."
        )
    metric = f" {in_a_sentence(summary.select)}" if summary.select else ""
    return (
        f"Training never beat the starting model on validation{metric}, "
        "so the starting model was kept."
    )


def _change(change: Interval) -> str:
    return f"{number(change.mean, signed=True)} (95% interval {span(change, signed=True)})"


def _sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:].rstrip('.')}."


def _prompts(summary: Summary) -> str:
    """`evaluate` cannot know whether its prompts were held out, so it does not say so."""
    is_held_out = summary.method and not summary.seen_prompts
    return counted(summary.prompts, "held-out prompt" if is_held_out else "prompt")
