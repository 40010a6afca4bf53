"""Short ways to load and call rewards."""

from upweight.data.records import Answer
from upweight.rewards.total import load_rewards
from upweight.runtime.cache import Cache
from upweight.settings.rewards import RewardSettings


def load(*rewards, corpus=(), cache=None, **options):
    specs = RewardSettings.parse({"reward": rewards}).reward
    return load_rewards(specs, corpus=corpus, cache=Cache(cache), device="cpu", **options)


def answers(*items):
    """A string stands for an answer to the empty prompt."""
    return [Answer("", item) if isinstance(item, str) else item for item in items]


def totals(reward, *items, **options):
    return [score.total for score in load(reward, **options).score(answers(*items))]
