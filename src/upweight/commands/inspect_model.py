"""The part of `inspect` that needs a tokenizer or a model."""

from upweight.commands.inputs import rewards_for
from upweight.commands.inspect import TokenLengths
from upweight.data.reading.dataset import Dataset
from upweight.data.splits import Splits
from upweight.data.tokenizing.codec import TextCodec, tokenize
from upweight.methods import baseline
from upweight.methods.base import Job
from upweight.methods.logs import has_rewards, logged_answers, with_rewards
from upweight.methods.scaling import fit_scaling
from upweight.models.loading import build_policy
from upweight.models.source import ModelSource, explained, load_tokenizer
from upweight.runtime.cache import Cache
from upweight.settings.commands import InspectSettings
from upweight.settings.stored import model_folder
from upweight.settings.train import TrainSettings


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
    training = TrainSettings.parse({**dict(settings), "method": "a_reg", "out": "unused"})
    job = Job(training, source, splits, rewards, cache)
    examples = with_rewards(dataset.examples, job)
    if not has_rewards(examples):
        return _lengths(dataset, policy.codec), None
    scaling = fit_scaling(examples, job)
    groups = tokenize(policy.codec, examples).groups
    answers = logged_answers(examples, groups, scaling.logged, policy.codec)
    return _lengths(dataset, policy.codec), baseline.advantages(policy, answers, [], scaling, job)


def _lengths(dataset: Dataset, codec: TextCodec) -> TokenLengths:
    limits = codec.settings.max_prompt_tokens, codec.settings.max_completion_tokens
    return TokenLengths(*codec.lengths(dataset.examples), *limits)
