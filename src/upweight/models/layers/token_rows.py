"""Training single tokens' embeddings beside a LoRA adapter.

A base model was never trained on some tokens, such as an end of turn or <think>. Their rows of the
LM head are still as initialized, or have drifted along with every other unused row. No hidden
state can then single one out, so LoRA alone never learns to write it.
"""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from peft import LoraConfig
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.utils import TrainableTokensWrapper
from peft.utils.other import set_additional_trainable_modules
from torch import Tensor, nn

from upweight.models.layers.written_tokens import WrittenTokens
from upweight.runtime.terminal import inflected

Shapes = Mapping[str, Sequence[int]]

_CLOSE = 0.1
"""The distance under which rows of the head count as equal, as a share of the typical row's
distance from the mean. SmolLM2-135M's <|im_end|> is 0.02 from another row, and 0.2 in the
instruction-tuned model. End-of-text tokens are at 0.7 or more."""
_CHUNK_ROWS = 4096
_HASHES, _HASH_BITS = 3, 16

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TokenRows:
    """The tokens that LoRA on the linear layers could not learn: new ones, and untrained ones."""

    new: Sequence[int] = ()
    """Tokens that were added to the vocabulary."""
    written: WrittenTokens | None = None
    """The answers' tokens. Those that the model was never trained on are trained too."""
    resumed: Shapes | None = None
    """The shapes of a resumed run's weights, by name. No other embeddings are added to them."""

    def plan(self, model: Any, layers: list[str]) -> tuple[list[str], Any]:
        """For a new adapter on `layers`: its `target_modules` and `trainable_token_indices`.

        PEFT cannot train single rows of a layer that has LoRA, or of the embedding beside a head
        with LoRA. There LoRA learns the tokens, since one of its factors has a row for each.
        """
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        modules = dict(model.named_modules())
        heads = [name for name, module in modules.items() if module is head]
        tables = [
            name
            for name, module in modules.items()
            if isinstance(module, nn.Embedding) and module.weight is embedding.weight
        ]
        on_head, on_table = (
            [target for target in layers if any(is_named(name, target) for name in names)]
            for names in (heads, tables)
        )
        if on_head and not model.config.is_encoder_decoder:
            is_kept = self.resumed is None or any("lora_embedding" in n for n in self.resumed)
            if on_table or not (is_kept and (self.new or self._untrained(model))):
                return layers, None
            log.info("The embedding gets LoRA too, to learn the tokens that are new to it.")
            return [*layers, *tables], None
        if not (ids := [*self.new, *self._further(model, self.new)]):
            return layers, None
        if on_table and not model.config.is_encoder_decoder:
            return layers, dict.fromkeys(heads, ids) or None
        if dropped := on_head + on_table:  # LoRA would untie the encoder's and decoder's tables.
            log.info("%s trains the new tokens' rows, in place of LoRA.", " and ".join(dropped))
        return [target for target in layers if target not in dropped], _indices(model, ids)

    def extend(self, model: Any) -> None:
        """Add the untrained tokens that a continued adapter does not train yet."""
        config, name, base = model.active_peft_config, model.active_adapter, model.get_base_model()
        parts = base.get_input_embeddings(), base.get_output_embeddings()
        is_free = all(
            isinstance(p, nn.Embedding | nn.Linear | TrainableTokensWrapper) for p in parts
        )
        if not (isinstance(config, LoraConfig) and is_free):
            return
        layers = [m for m in base.modules() if isinstance(m, TrainableTokensLayer)]
        known = layers[0].token_indices[name] if layers else []
        is_uniform = all(layer.token_indices[name] == known for layer in layers)
        if not (is_uniform and (more := self._further(base, known))):
            return
        ids, before = [*known, *more], config.trainable_token_indices
        if not layers:
            config.trainable_token_indices = _indices(base, ids)
            set_additional_trainable_modules(base, config, base.config.to_dict(), name)
            return
        config.trainable_token_indices = (
            dict.fromkeys(before, ids) if isinstance(before, dict) else ids
        )
        for layer in layers:
            if not layer.tied_adapter:
                trained = layer.trainable_tokens_delta[name].data
                layer.update_layer(name, token_indices=ids)
                layer.trainable_tokens_delta[name].data[: len(known)] = trained

    def _untrained(self, model: Any) -> list[int]:
        return untrained_tokens(model, *self.written) if self.written else []

    def _further(self, model: Any, known: Sequence[int]) -> list[int]:
        """The untrained tokens that are not `known`, as far as a resumed run trained them."""
        found = [token for token in self._untrained(model) if token not in known]
        if self.resumed is not None:
            held = (shape[0] for name, shape in self.resumed.items() if "tokens_delta" in name)
            del found[max(held, default=len(known)) - len(known) :]
        if found:
            trained = inflected(len(found), "its embedding trains", "their embeddings train")
            log.info(f"The model never learned {len(found)} of the answers' tokens, so {trained}.")
        return found


def is_named(name: str, target: str) -> bool:
    return f".{name}".endswith(f".{target}")


def _indices(model: Any, ids: Sequence[int]) -> list[int] | dict[str, list[int]]:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if head is None or head.weight is embedding.weight:
        return list(ids)
    return {
        name: list(ids) for name, module in model.named_modules() if module in (embedding, head)
    }


@torch.no_grad()
def untrained_tokens(model: Any, likely: Sequence[int], others: Collection[int] = ()) -> list[int]:
    """The tokens whose row of the head is close to zero, to the mean, or to another row.

    Each of `likely` is compared with every row. That would take too long for the many `others`,
    which are screened first. They follow in the result.
    """
    weight = model.get_output_embeddings().weight
    if weight.is_meta or not weight.is_floating_point():
        return []

    def by_row(compute: Callable[[Tensor], Tensor]) -> Tensor:
        return torch.cat([compute(rows.float()) for rows in weight.split(_CHUNK_ROWS)])

    mean = by_row(lambda rows: rows.sum(0, keepdim=True)).sum(0) / len(weight)
    from_mean = by_row(lambda rows: (rows - mean).norm(dim=1))
    limit, norms = _CLOSE * from_mean.median(), by_row(lambda rows: rows.norm(dim=1))
    is_untrained = torch.minimum(from_mean, norms) < limit
    compared = list(likely)
    if others:
        shape, generator = (len(mean), _HASHES * _HASH_BITS), torch.Generator().manual_seed(0)
        projection = (torch.randn(shape, generator=generator) / shape[1] ** 0.5).to(mean)
        sketches = by_row(lambda rows: (rows - mean) @ projection)
        compared += _close_pairs(sketches.cpu(), 1.5 * limit.item()).intersection(others)
    own = weight[compared].float() - mean
    near = by_row(lambda rows: (torch.cdist(rows - mean, own) < limit).sum(0, keepdim=True))
    is_untrained[compared] |= near.sum(0) > 1  # Each is near itself.
    # A tied head has the embedding's padding row, which is exactly zero by design.
    embedding = getattr(
        model.get_input_embeddings(), "original_module", model.get_input_embeddings()
    )
    if (padding := getattr(embedding, "padding_idx", None)) is not None:
        is_untrained[padding : padding + 1] &= norms[padding : padding + 1] > 0
    found = set(is_untrained.nonzero()[:, 0].tolist())
    return [token for token in dict.fromkeys([*likely, *sorted(others)]) if token in found]


def _close_pairs(rows: Tensor, limit: float) -> set[int]:
    """Rows within `limit` of another, by locality-sensitive hashing. It may miss a lone pair."""
    found = set()
    for part in rows.double().split(_HASH_BITS, dim=1):
        code = (part > 0).double() @ 2.0 ** torch.arange(_HASH_BITS, dtype=torch.double)
        order = (code + part[:, 0].sigmoid()).argsort()
        is_close = rows[order].diff(dim=0).norm(dim=1) < limit
        found |= {*order[1:][is_close].tolist(), *order[:-1][is_close].tolist()}
    return found
