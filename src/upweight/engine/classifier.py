"""A causal classifier, such as a reward model, on packed rows."""

from collections.abc import Sequence
from typing import Any, Self

from torch import Tensor

from upweight.data.records import Group
from upweight.engine.base import Ids
from upweight.engine.causal import CausalEngine
from upweight.engine.choice import FAST_CAUSAL, why_not_fast
from upweight.engine.collator import Collator
from upweight.engine.tree import as_tokens, common_length


class PackedClassifier:
    """Reads each text at its last token, and computes what texts share only once."""

    def __init__(self, model: Any) -> None:
        self._model, self._engine = model, CausalEngine(Collator(model), model.dtype)

    @classmethod
    def of(cls, model: Any) -> Self | None:
        """None for a model that needs its own forward pass."""
        is_causal = model.config.model_type in FAST_CAUSAL and hasattr(model, "score")
        is_one_way = not getattr(model.config, "use_bidirectional_attention", None)
        return cls(model) if is_causal and is_one_way and not why_not_fast(model) else None

    def logits(self, texts: Sequence[Ids]) -> Tensor:
        """[texts, labels] in fp32."""
        return self._model.score(self._engine.last_states(texts)).float()


def as_group(texts: Sequence[Ids]) -> Group:
    """The group of which a model reads just these texts. Its prompt is what they all share."""
    shared = min(common_length(as_tokens(texts[0]), as_tokens(text)) for text in texts)
    return Group(texts[0][:shared], [[*text[shared:], 0] for text in texts])
