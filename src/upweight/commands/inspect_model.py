"""The part of `inspect` that needs a tokenizer or a model."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from itertools import chain, groupby, islice

from transformers import PreTrainedConfig

from upweight.commands.inputs import rewards_for
from upweight.data.inspection import Stretch, TokenLengths
from upweight.data.prompt_templates import IMAGE_MARK
from upweight.data.reading.dataset import Dataset
from upweight.data.splits import Splits
from upweight.data.tokenizing.codec import TextCodec, tokenize
from upweight.data.tokenizing.sequences import TokenSequence, sequences_of
from upweight.models.build import build_codec, build_policy
from upweight.models.storage.source import ModelSource, explained, load_tokenizer
from upweight.planning.prompts import with_prompt_defaults
from upweight.runtime.cache import Cache
from upweight.sampling.generator import LocalGenerator
from upweight.settings.commands import InspectSettings
from upweight.settings.stored import model_folder
from upweight.settings.train import TrainSettings
from upweight.sources.logs.answers import has_rewards
from upweight.sources.logs.source import Logs

SHOWN_SEQUENCES = 4
_LEAD_IN = 8


def measure_with_model(
    dataset: Dataset, settings: InspectSettings
) -> tuple[TokenLengths, list[float] | None]:
    """Token counts and, given a model, the advantages that `train` would find by default."""
    source = ModelSource.find(settings) if settings.model else _tokenizer_alone(settings)
    examples = dataset.examples
    samples = not any(example.completions for example in examples)
    settings = with_prompt_defaults(settings, source, examples, samples=samples)
    if not settings.model:
        return _lengths(dataset, build_codec(None, source, settings)), None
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


def _tokenizer_alone(settings: InspectSettings) -> ModelSource:
    """A stand-in for a causal model with this tokenizer and no limit on its positions."""
    name = model_folder(settings.tokenizer or "")
    with explained(f"the tokenizer {settings.tokenizer!r}"):
        tokenizer = load_tokenizer(name, trust_remote_code=settings.trust_remote_code)
    return ModelSource(
        name, None, PreTrainedConfig(), tokenizer, is_classifier=False, auto_class=None
    )


def _lengths(dataset: Dataset, codec: TextCodec) -> TokenLengths:
    limits = codec.settings.prompt_limit, codec.settings.completion_limit
    groups = tokenize(codec, dataset.examples[:SHOWN_SEQUENCES]).groups
    first = islice(chain.from_iterable(map(sequences_of, groups)), SHOWN_SEQUENCES)
    shown = [_stretches(codec, sequence) for sequence in first]
    return TokenLengths(*codec.lengths(dataset.examples), *limits, shown)


def _stretches(codec: TextCodec, sequence: TokenSequence) -> list[Stretch]:
    def text(ids: Sequence[int]) -> str:
        """With one mark for all the placeholders of an image."""
        runs = groupby(ids, key=lambda token: min(token, 0))
        decode = partial(codec.tokenizer.decode, clean_up_tokenization_spaces=False)
        return "".join(IMAGE_MARK if image else decode(list(run)) for image, run in runs)

    stretches, end = [], 0
    for trained, run in groupby(sequence.loss_mask):
        start, end = end, end + len(list(run))
        lead = max(start - _LEAD_IN, 0)  # Decoded by itself, a stretch could lose a space.
        before, whole = text(sequence.ids[lead:start]), text(sequence.ids[lead:end])
        stretches.append(Stretch(text=whole[len(before) :], trained=trained))
    return stretches
