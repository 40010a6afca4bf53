"""What a data set's statistics mean for training, in words."""

from collections.abc import Iterator

from upweight.data.inspection import Inspection

NOTABLE_CORRELATION = 0.3
NOTABLE_SHARE = 0.1


def advise(found: Inspection) -> list[str]:
    return [*_on_rewards(found), *_on_advantages(found), *_on_repeats(found), *_on_lengths(found)]


def _on_rewards(found: Inspection) -> Iterator[str]:
    counts, rewards = found.counts, found.rewards
    if not counts.answers:
        yield "There are only prompts. Use them with `generate`, or with `train` and a --reward."
    elif rewards is None:
        yield (
            "No answer has a reward, so training would imitate them all. "
            "Add rewards with `upweight score`, or name their column with --reward-column."
        )
    else:
        if counts.scored < counts.answers:
            yield f"No reward is given for {counts.answers - counts.scored:,} of the answers."
        if rewards.spread.min == rewards.spread.max:
            yield "Every reward is the same, so they cannot tell good answers from bad ones."
        if abs(correlation := rewards.length_correlation or 0) >= NOTABLE_CORRELATION:
            yield (
                f"{'Longer' if correlation > 0 else 'Shorter'} answers have higher rewards "
                f"(r = {correlation:.2f}). A model may learn length in place of quality."
            )
    agreement = found.preferences.reward_agrees if found.preferences else None
    if agreement is not None and agreement < 1 - NOTABLE_SHARE:
        yield f"The rewards agree with the stored order in only {agreement:.0%} of the pairs."


def _on_advantages(found: Inspection) -> Iterator[str]:
    advantages = found.advantages
    if advantages is None:
        if found.rewards:
            yield "Give --model to see how many answers are better than is usual for their prompt."
    elif not advantages.positive_share:
        yield "No answer is better than is usual for its prompt, so there is nothing to learn."
    elif advantages.effective_sample_size < NOTABLE_SHARE * advantages.count:
        yield "A few answers stand far above the rest. Keep runs short, or they are memorised."


def _on_repeats(found: Inspection) -> Iterator[str]:
    counts = found.counts
    if counts.duplicate_answers > NOTABLE_SHARE * counts.answers:
        share = counts.duplicate_answers / counts.answers
        yield f"{share:.0%} of the answers are duplicates. Each copy is trained on."


def _on_lengths(found: Inspection) -> Iterator[str]:
    if found.prompt_lengths.truncation is None:
        yield "Lengths are in words. To see what truncation will cut, give --model or --tokenizer."
    for lengths, loss, option in (
        (
            found.prompt_lengths,
            "prompts lose their beginning or their oldest turns",
            "--max-prompt-tokens",
        ),
        (found.answer_lengths, "answers lose their end", "--max-completion-tokens"),
    ):
        if lengths and lengths.truncation and lengths.truncation.share_of_texts > NOTABLE_SHARE:
            yield (
                f"{lengths.truncation.share_of_texts:.0%} of the {loss}. "
                f"{option} {lengths.spread.p95:.0f} would keep about 95% whole."
            )
