"""Training single tokens' embeddings beside a LoRA adapter."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from peft import LoraConfig
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.utils import TrainableTokensWrapper
from peft.utils.other import set_additional_trainable_modules
from torch import nn

from upweight.models.layers.untrained_tokens import untrained_tokens
from upweight.models.layers.written_tokens import WrittenTokens

Shapes = Mapping[str, Sequence[int]]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TokenRows:
    """The tokens that LoRA on the linear layers could not learn: new ones, and untrained ones."""

    new: Sequence[int]
    written: WrittenTokens | None
    resumed: Shapes | None
    """The shapes of a resumed run's weights, by name. It goes on with just those weights."""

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
        if dropped := on_head + on_table:  # LoRA would part the encoder's table from the decoder's.
            log.info("%s trains the new tokens' rows, in place of LoRA.", " and ".join(dropped))
        return [target for target in layers if target not in dropped], _indices(model, ids)

    def extend(self, model: Any) -> None:
        """Give a continued adapter the rows that it lacks."""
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
        """The untrained tokens whose rows follow those of the `known` ones."""
        found = [token for token in self._untrained(model) if token not in known]
        if self.resumed is not None:
            held = (shape[0] for name, shape in self.resumed.items() if "tokens_delta" in name)
            del found[max(held, default=len(known)) - len(known) :]
        if found:
            message = (
                "The model never learned %d of the answers' tokens, so their embeddings train."
            )
            log.info(message, len(found))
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
