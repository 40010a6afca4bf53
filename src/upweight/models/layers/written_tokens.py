"""The tokens that a run teaches a model to write."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, compress
from typing import NamedTuple, Self
from weakref import WeakKeyDictionary

from upweight.data.records import Completion, Example
from upweight.data.tokenizing.codec import TextCodec, Tokenized, tokenize

_scanned: WeakKeyDictionary[TextCodec, tuple[Sequence[Example], Tokenized]] = WeakKeyDictionary()


class WrittenTokens(NamedTuple):
    """The candidates among which untrained tokens are looked for."""

    special: Sequence[int]
    """The end tokens, and after them the tags."""
    ordinary: frozenset[int]

    @classmethod
    def of(cls, codec: TextCodec, examples: Sequence[Example], named: Sequence[str]) -> Self:
        """Those of the examples' answers, those that end any answer, and the `named` ones."""
        written: set[int] = set()
        if any(example.completions for example in examples):
            _scanned[codec] = examples, tokenize(codec, examples)
            for group in _scanned[codec][1].groups:
                ids = chain.from_iterable(group.completions)
                written.update(compress(ids, group.loss_mask) if group.loss_masks else ids)
        tags = written.intersection(codec.tokenizer.get_added_vocab().values())
        tags |= set(codec.tokenizer.convert_tokens_to_ids(list(named)))
        return cls([*sorted(_end_ids(codec, examples)), *sorted(tags)], frozenset(written - tags))


def tokenize_once(codec: TextCodec, examples: Sequence[Example]) -> Tokenized:
    """`tokenize`, reusing the result of `WrittenTokens.of` for the same examples."""
    scanned = _scanned.pop(codec, None)
    return scanned[1] if scanned and scanned[0] is examples else tokenize(codec, examples)


def _end_ids(codec: TextCodec, examples: Sequence[Example]) -> set[int]:
    """The tokens that end a completion: a chat's may differ from plain text's."""
    one_of_each = {isinstance(example.prompt, str): example for example in examples}.values()
    probes = (replace(example, completions=[Completion("a")]) for example in one_of_each)
    return {codec.group(probe).completions[0][-1] for probe in probes} & codec.stop_ids
