"""`upweight.tokenize`: the sequences that `train` would make of some data."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from upweight.data.prompt_templates import require_columns
from upweight.data.reading.dataset import read_dataset
from upweight.data.records import Example
from upweight.data.splits import Splits
from upweight.data.tokenizing.codec import tokenize
from upweight.data.tokenizing.sequences import TokenSequence, sequences_of
from upweight.errors import UserError
from upweight.methods.config import TrainConfig
from upweight.models.build import build_codec
from upweight.models.storage.source import ModelSource
from upweight.models.storage.weights import add_tokens
from upweight.models.vision.codec import VisionCodec
from upweight.planning.auto import with_method
from upweight.planning.episodes import with_tools
from upweight.planning.prompts import with_prompt_defaults
from upweight.planning.request import Request
from upweight.sources.logs.answers import is_scored
from upweight.sources.logs.source import Logs


def trained_sequences(values: Mapping[str, Any]) -> list[TokenSequence]:
    """The token sequences of all the data, with no prompts held out."""
    request = Request.of(values)
    settings = request.settings
    dataset, is_auto = read_dataset(settings.data, settings), settings.method == "auto"
    require_columns(dataset.examples, settings.prompt_template)
    examples = with_tools(dataset.examples, settings)
    with suppress(UserError):  # Data that no method could train on still has tokens to show.
        settings, _ = with_method(request, dataset)
    if settings.method != "auto":
        examples = _trained(settings, Splits(examples, reward_kind=dataset.reward_kind), is_auto)
    source = ModelSource.find(settings)
    settings = with_prompt_defaults(settings, source, examples, samples=bool(settings.samples))
    add_tokens(source, settings.add_tokens)
    codec = build_codec(None, source, settings)
    found = [one for group in tokenize(codec, examples).groups for one in sequences_of(group)]
    if not isinstance(codec, VisionCodec):
        return found
    image = codec.placeholders[0]
    return [replace(one, ids=[image if token < 0 else token for token in one.ids]) for one in found]


def _trained(settings: TrainConfig, splits: Splits, is_auto: bool) -> list[Example]:
    """The examples with only the answers that a named method reads, scored if it scores them."""
    source = settings.definition.source
    if source.trains_scorer:
        raise UserError(f"{settings.method} trains on no tokens, but on a score for each text.")
    wanted: dict[int, set[int]] = defaultdict(set)
    for index, places in source.items(settings, splits):
        wanted[index].update(places)
    weighs = isinstance(source, Logs) and source.weight != "one"
    is_scored_later = weighs and settings.trains_on_reward and not is_scored(splits)
    examples = []
    for index, example in enumerate(splits.train):
        answers = [
            one for n, one in enumerate(example.completions) if is_auto or n in wanted[index]
        ]
        if is_scored_later:  # A score, whatever it will be, belongs to the last turn.
            answers = [replace(one, reward=0.0) for one in answers]
        if answers or settings.samples or not example.completions:
            examples.append(replace(example, completions=answers))
    return examples
