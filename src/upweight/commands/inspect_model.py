"""The part of `inspect` that needs a tokenizer or a model."""

from contextlib import nullcontext

from upweight.commands.inputs import rewards_for
from upweight.commands.inspect import TokenLengths
from upweight.data.reading.dataset import Dataset
from upweight.data.splits import Splits
from upweight.data.tokenizing.codec import TextCodec
from upweight.models.build import build_policy
from upweight.models.storage.source import ModelSource, explained, load_tokenizer
from upweight.rollout.generator import LocalGenerator
from upweight.runtime.cache import Cache
from upweight.settings.commands import InspectSettings
from upweight.settings.stored import model_folder
from upweight.settings.train import TrainSettings
from upweight.sources.logs.answers import has_rewards
from upweight.sources.logs.source import Logs


def measure_with_model(
    dataset: Dataset, settings: InspectSettings
) -> tuple[TokenLengths, list[float] | None]:
    """Token counts and, given a model, the advantages that `train` would find by default."""
    if not settings.model:
        with explained(f"the tokenizer {settings.tokenizer!r}"):
            tokenizer = load_tokenizer(
                model_folder(settings.tokenizer or ""), trust_remote_code=settings.trust_remote_code
            )
        return _lengths(dataset, TextCodec(tokenizer, settings, encoder_decoder=False)), None
    source = ModelSource.find(settings)
    policy = build_policy(source, settings, settings)
    cache = Cache(settings.cache_dir)
    rewards = rewards_for(settings, dataset.examples, cache, settings.device)
    splits = Splits(dataset.examples, reward_kind=dataset.reward_kind)
    lengths = _lengths(dataset, policy.codec)
    if not (has_rewards(dataset.examples) or (rewards.trained and lengths.completions)):
        return lengths, None
    training = TrainSettings.parse({**dict(settings), "out": "unused"})
    logs = Logs().dataset(training, policy, splits, rewards, cache)
    return lengths, logs.weights(nullcontext(LocalGenerator(policy)))["train"]


def _lengths(dataset: Dataset, codec: TextCodec) -> TokenLengths:
    limits = codec.settings.max_prompt_tokens, codec.settings.max_completion_tokens
    return TokenLengths(*codec.lengths(dataset.examples), *limits)
