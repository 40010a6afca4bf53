"""What the rewards gave to each turn of an episode."""

from dataclasses import replace
from itertools import pairwise

from upweight.rewards.total import Score
from upweight.sampling.answers import Generated


def credited(generated: Generated, score: Score) -> tuple[Generated, Score]:
    """An episode with each turn's weighted reward, and a score that places none on sentences.

    Those are the last turn's, so their mean counts for the episode.
    """
    answer = generated.answer
    if not answer.episode:
        return generated, score
    spans = pairwise([0, *answer.turn_ends]) if score.by_token else ()
    earned = [sum(score.by_token[start:end]) for start, end in spans]
    answer = replace(answer, episode={**answer.episode, "turn_rewards": earned}, environment=None)
    return replace(generated, answer=answer), replace(score, sentences=(), sentence_part=0.0)
