"""What the rewards gave to each turn of an episode."""

from dataclasses import replace
from itertools import pairwise

from upweight.rewards.base import Score
from upweight.sampling.answers import Generated


def credited(generated: Generated, score: Score) -> tuple[Generated, Score]:
    """Records each turn's weighted reward in the episode, and drops the score's sentence rewards.

    Sentences come from the last turn only, so their mean counts for the episode as a whole.
    """
    answer = generated.answer
    if not answer.episode:
        return generated, score
    spans = pairwise([0, *answer.turn_ends]) if score.by_token else ()
    earned = [sum(score.by_token[start:end]) for start, end in spans]
    answer = replace(answer, episode={**answer.episode, "turn_rewards": earned}, environment=None)
    return replace(generated, answer=answer), replace(score, sentences=(), sentence_part=0.0)
