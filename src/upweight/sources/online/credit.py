"""Putting a completion's reward on its tokens."""

import math
from collections.abc import Callable, Iterable, Sequence

import torch

from upweight.data.tokenizing.alignment import last_tokens
from upweight.engine.sampler import Rollout
from upweight.settings.sources import OnlineSettings
from upweight.training.collector import ScoredRollout
from upweight.training.experience import Experience


def experience_of(
    scored: ScoredRollout,
    decode: Callable[[Sequence[int]], str],
    penalty: float = 0.0,
    trained: Iterable[str] = (),
) -> Experience:
    """Token and sentence rewards go on their tokens. The rest, less `penalty`, goes on the last.

    A token outside the loss mask passes its reward to the trained one before it.
    """
    score, rollout, group = scored.score, scored.rollout, scored.generated.group
    assert score.total is not None
    mask = torch.tensor(group.loss_mask)
    earned = torch.zeros(len(mask))
    rewards = torch.tensor(score.by_token) if score.by_token else earned.clone()
    rewards[-1] += score.total - score.sentence_part - sum(score.by_token) - penalty
    places = last_tokens(decode, rollout.ids, [sentence.end for sentence in score.sentences])
    for sentence, place in zip(score.sentences, places, strict=True):
        earned[place if sentence.end else -1] += sentence.credit
    owners = mask.nonzero()[:, 0][(mask.cumsum(0) - 1).clamp(min=0)]
    rewards, earned = (
        torch.zeros(len(mask)).index_add(0, owners, it) for it in (rewards + earned, earned)
    )
    # Not the sum of the tokens' rewards, whose rounding would tell equal totals apart.
    total = score.total - score.sentence_part + sum(s.credit for s in score.sentences) - penalty
    parts = [math.nan if (one := score.components[name]) is None else one for name in trained]
    return Experience(
        group,
        sampled_logprobs=torch.tensor(rollout.logprobs).where(mask, 0.0),
        values=torch.tensor(rollout.values),
        token_rewards=rewards,
        sentence_rewards=earned,
        rewards=torch.tensor([total], dtype=torch.float32),
        reward_parts=torch.tensor([*parts, -penalty], dtype=torch.float32),
        stopped=rollout.stopped,
    )


def truncation_penalty(rollout: Rollout, limit: int, settings: OnlineSettings) -> float:
    """All of it for a completion that was cut off, and a growing share within the buffer."""
    if not rollout.stopped:
        return settings.truncation_penalty
    if not (buffer := settings.truncation_buffer):
        return 0.0
    return settings.truncation_penalty * max(len(rollout.ids) - (limit - buffer), 0) / buffer
