"""From rows of token ids to a model's keyword arguments."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

# Finite, so that no KL term is NaN, and within float16's range.
_SUPPRESSED_LOGIT = -1e4
_PLACEHOLDERS_ARE_PADDING = ("gemma4", "gemma4_unified")
"""These read an image's, video's or sound's token as the pad token, even where none is given."""


class Collator:
    """Builds the inputs of a text model. Subclasses in models/vision/ add images."""

    suppressed_tokens: Sequence[int] = ()
    """Tokens that the model reads, but must never generate."""

    def __init__(self, model: Any) -> None:
        self.model = model

    @property
    def backbone(self) -> Any:
        """A causal model's text layers, without its LM head."""
        is_multimodal = hasattr(self.model.config, "text_config")
        return self.model.get_decoder() if is_multimodal else self.model.base_model

    @property
    def identity(self) -> str | None:
        """For cache keys: what the inputs depend on besides the ids."""
        return None

    def padded(self, rows: Sequence[Sequence[int]], left: bool = False) -> dict[str, Any]:
        """A padded batch, for the whole model or its encoder."""
        ids, mask = pad(rows, self.model.device, left)
        return {"input_ids": ids, "attention_mask": mask.long()}

    def packed(self, ids: Tensor) -> dict[str, Tensor]:
        """A packed row, for the backbone."""
        config = self.model.config
        if config.model_type in _PLACEHOLDERS_ARE_PADDING:
            tokens = config.image_token_id, config.video_token_id, config.audio_token_id
            for token in filter(None, tokens):
                ids = ids.masked_fill(ids == token, config.text_config.pad_token_id)
        return {"input_ids": ids}

    def suppress(self, logits: Tensor) -> Tensor:
        if not self.suppressed_tokens:
            return logits
        ids = torch.tensor(self.suppressed_tokens, device=logits.device)
        return logits.index_fill(-1, ids, _SUPPRESSED_LOGIT)


def pad(
    rows: Sequence[Sequence[int]], device: torch.device, left: bool = False
) -> tuple[Tensor, Tensor]:
    """Ids and their boolean mask. The mask comes from lengths, so the filler id is arbitrary."""
    width = max(map(len, rows))
    filled = [
        [0] * (width - len(row)) + list(row) if left else list(row) + [0] * (width - len(row))
        for row in rows
    ]
    mask = torch.arange(width) < torch.tensor([len(row) for row in rows])[:, None]
    return torch.tensor(filled, device=device), (mask.flip(1) if left else mask).to(device)
