"""Short ways to load and call rewards."""

from upweight.commands.inputs import rewards_for
from upweight.data.records import Answer, Completion, Example
from upweight.rewards.catalog import load_rewards
from upweight.runtime.cache import Cache
from upweight.settings.rewards import RewardSettings


def load(*rewards, corpus=(), cache=None, max_failures=1.0, trainer_state=None, **flags):
    flags |= {"reward": rewards, "max_reward_failures": max_failures}
    settings = RewardSettings.parse(flags)
    train = [Example("", [Completion(text) for text in corpus])]
    if trainer_state:
        return load_rewards(settings, train, Cache(cache), "cpu", trainer_state)
    return rewards_for(settings, train, Cache(cache), "cpu")


def answers(*items):
    """A string stands for an answer to the empty prompt."""
    return [Answer("", item) if isinstance(item, str) else item for item in items]


def totals(reward, *items, **options):
    return [score.total for score in load(reward, **options).score(answers(*items))]
