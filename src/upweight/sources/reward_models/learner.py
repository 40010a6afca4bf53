"""A reward model in training."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from peft import PeftModel, get_base_model_state_dict
from torch import Tensor
from torch.nn import Parameter

from upweight.data.records import Group
from upweight.engine.batching import micro_batches, tree_batches
from upweight.engine.classifier import as_group
from upweight.losses.batch import ScoreBatch
from upweight.losses.records import Loss, LossFunction
from upweight.models.layers.adapters import trainable
from upweight.models.passes import in_batches
from upweight.models.scorer import Scorer
from upweight.models.storage.saving import save_model, save_weights
from upweight.rewards.encoding import Encoded, classifier_logits
from upweight.training.loader import Update


@dataclass(frozen=True, slots=True)
class EncodedTexts:
    """A ranking, best first, or one answer with its score. Each text includes the prompt."""

    texts: Sequence[Encoded]
    target: float | None

    @property
    def group(self) -> Group:
        return as_group([text["input_ids"] for text in self.texts])


class ScorerLearner:
    """Turns encoded texts into a `ScoreBatch`."""

    def __init__(self, scorer: Scorer) -> None:
        self.model, self.tokenizer, self.hardware = scorer.model, scorer.tokenizer, scorer.hardware
        self._packed = scorer.packed
        # A cache of keys would be filled twice where activations are recomputed.
        self.model.config.get_text_config().use_cache = False

    def parameters(self) -> dict[str, Parameter]:
        return trainable(self.model)

    def micro_batches(self, groups: Sequence[Group]) -> list[list[int]]:
        budget = self.hardware.micro_batch_tokens
        if self._packed:
            return tree_batches(groups, budget, borrows=not self.hardware.sharded)
        return micro_batches(list(map(_widened, groups)), _padded_size, budget)

    def loss(self, items: Sequence[EncodedTexts], update: Update, loss: LossFunction) -> Loss:
        return loss(_batch(items, self._scores(items)))

    @torch.no_grad()
    def held_out_batch(self, items: Sequence[EncodedTexts]) -> ScoreBatch:
        """All of them at once, from passes without gradients."""
        rows = in_batches(
            self.hardware,
            items,
            lambda item: item.group,
            lambda own: self._scores(own).cpu().split([len(item.texts) for item in own]),
            lambda own: self.micro_batches([item.group for item in own]),
        )
        return _batch(items, torch.cat(rows))

    def pinned_steps(self) -> set[int]:
        return set()

    def save(self, folder: Path) -> None:
        save_model(self.model, self.tokenizer, folder)
        if isinstance(self.model, PeftModel):
            # Only a configuration can say that there is one output, and where transformers finds
            # one beside an adapter, it looks there for the frozen weights too.
            base = copy.copy(self.model.get_base_model())
            base.hf_quantizer = None  # It would save every weight, in place of those given.
            save_weights(base, folder, get_base_model_state_dict(self.model))

    def _scores(self, items: Sequence[EncodedTexts]) -> Tensor:
        with self.hardware.autocast():
            texts = [text for item in items for text in item.texts]
            if self._packed:
                return self._packed.logits([text["input_ids"] for text in texts])[:, 0]
            return classifier_logits(self.model, texts)[:, 0].float()


def _batch(items: Sequence[EncodedTexts], scores: Tensor) -> ScoreBatch:
    targets = None if items[0].target is None else scores.new_tensor([one.target for one in items])
    return ScoreBatch(scores, [len(item.texts) for item in items], targets)


def _widened(group: Group) -> Group:
    """With the longest text as the prompt, so that groups sort by their padded width."""
    return Group([*group.prompt, *max(group.completions, key=len)[:-1]], group.completions)


def _padded_size(groups: Sequence[Group]) -> int:
    return sum(len(group.completions) for group in groups) * max(len(g.prompt) for g in groups)
