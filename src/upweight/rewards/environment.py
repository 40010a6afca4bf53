"""The reward that an episode's environment gave it."""

from collections.abc import Sequence
from typing import Any

from upweight.data.records import Answer
from upweight.rewards.base import Failure, Reward


def environment_reward() -> Reward:
    return Reward(_scores)


def _scores(answers: Sequence[Answer]) -> list[Any]:
    return list(map(_score, answers))


def _score(answer: Answer) -> Any:
    """Each turn's reward stands on that turn's last token."""
    episode = answer.episode
    if not episode or episode["reward"] is None:
        return Failure("needs an episode that an --environment has scored", "prompt")
    if not (episode["turn_rewards"] and answer.token_ids):
        return episode["reward"]
    tokens = [0.0] * len(answer.token_ids)
    for end, reward in zip(answer.turn_ends, episode["turn_rewards"], strict=True):
        tokens[end - 1] = reward
    return {"tokens": tokens}
