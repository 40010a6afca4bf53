"""Published reward models whose heads transformers does not know."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    GPT2Model,
    GPT2PreTrainedModel,
    GPTNeoXModel,
    GPTNeoXPreTrainedModel,
    PreTrainedConfig,
    RobertaModel,
)
from transformers.modeling_outputs import SequenceClassifierOutput

from upweight.models.storage.tensor_files import read_torch_file

COMET_HEAD_FILE = "custom_roberta_classification_head.pt"


def _last_state(trunk: nn.Module, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
    states = trunk(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
    return states[torch.arange(len(states)), attention_mask.sum(1) - 1]


class OpenAssistantReward(GPTNeoXPreTrainedModel):
    """The model type `gpt_neox_reward_model`: one logit from the last token."""

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)
        config.num_labels = 1
        self.gpt_neox = GPTNeoXModel(config)
        self.out_proj = nn.Linear(config.hidden_size, 1)
        self.post_init()

    def forward(self, input_ids: Tensor, attention_mask: Tensor, **_: Any) -> Any:
        state = _last_state(self.gpt_neox, input_ids, attention_mask)
        return SequenceClassifierOutput(logits=self.out_proj(state))


class ToxiChatClassifier(GPT2PreTrainedModel):
    """The architecture `GPT2ForOC_S_offensive`: safe or offensive, from the final EOS."""

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)
        config.id2label = {0: "safe", 1: "offensive"}
        self.transformer = GPT2Model(config)
        self.off_classifier = nn.Linear(config.hidden_size, 2)
        self.post_init()

    def forward(self, input_ids: Tensor, attention_mask: Tensor, **_: Any) -> Any:
        state = _last_state(self.transformer, input_ids, attention_mask)
        return SequenceClassifierOutput(logits=self.off_classifier(state))


class CometCritic(nn.Module):
    """RoBERTa's pooler, then a two-layer head that is stored in a file of its own."""

    def __init__(self, roberta: RobertaModel, head_file: Path) -> None:
        super().__init__()
        weights = read_torch_file(head_file)
        width = len(weights["dense.bias"])
        self.config = roberta.config
        self.config.num_labels = 1
        self.base_model = roberta
        self.head = nn.ModuleDict(
            {"dense": nn.Linear(self.config.hidden_size, width), "out_proj": nn.Linear(width, 1)}
        )
        self.head.to(roberta.dtype).load_state_dict(weights)

    @property
    def device(self) -> torch.device:
        return self.base_model.device

    def forward(self, **inputs: Tensor) -> Any:
        hidden = self.head["dense"](self.base_model(**inputs).pooler_output)
        return SequenceClassifierOutput(logits=self.head["out_proj"](nn.functional.gelu(hidden)))
