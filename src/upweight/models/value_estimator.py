"""V(x): the reward to expect from a prompt, read from the frozen reference's states."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from upweight.settings.sources import BaselineSettings

_HEADS = 8
_DROPOUT = 0.1


@dataclass(frozen=True)
class ValueTargets:
    """What the estimator is fitted to: each prompt's hidden states, and its reward."""

    states: Sequence[Tensor]  # each [tokens, width]
    rewards: Tensor  # [prompts]

    def __getitem__(self, indices: Sequence[int]) -> "ValueTargets":
        return ValueTargets([self.states[index] for index in indices], self.rewards[list(indices)])


class ValueEstimator(nn.Module):
    """Attention with one learned query, then a linear layer and a sigmoid.

    Inputs are standardised and the output starts at the mean reward, so that one learning rate
    suits every model and an estimator that learns nothing is the constant baseline.
    """

    center: Tensor
    spread: Tensor

    def __init__(self, targets: ValueTargets, max_value: float) -> None:
        super().__init__()
        some = torch.cat(list(targets.states[:256])).float()
        width = some.shape[1]
        self.register_buffer("center", some.mean(0))
        self.register_buffer("spread", some.std(0, correction=0).clamp_min(1e-3))
        self.max_value = max_value
        self.query = nn.Parameter(torch.randn(_HEADS, -(-width // _HEADS)))
        self.key, self.value = (nn.Linear(width, self.query.numel()) for _ in range(2))
        self.mix = nn.Linear(self.query.numel(), width)
        self.output = nn.Linear(width, 1)
        self.dropout = nn.Dropout(_DROPOUT)
        nn.init.zeros_(self.output.weight)
        nn.init.constant_(
            self.output.bias, torch.logit(targets.rewards.mean() / max_value, 1e-4).item()
        )

    def forward(self, states: Sequence[Tensor]) -> Tensor:
        tokens = torch.cat(list(states)).to(self.center.device).float()
        inputs = self.dropout((tokens - self.center) / self.spread)
        heads, size = self.query.shape
        # With one query, projecting it and the pooled states equals projecting every token.
        probe = torch.einsum("hs,hsw->hw", self.query, self.key.weight.view(heads, size, -1))
        prompts = inputs.split([len(prompt) for prompt in states])
        pooled = torch.stack([(probe @ x.T / size**0.5).softmax(1) @ x for x in prompts])
        values = torch.einsum("bhw,hsw->bhs", pooled, self.value.weight.view(heads, size, -1))
        attended = self.dropout(self.mix(values.flatten(1) + self.value.bias))
        return self.output(attended)[:, 0].sigmoid() * self.max_value

    @torch.no_grad()
    def predict(self, states: Sequence[Tensor]) -> Tensor:
        self.eval()
        return torch.cat([self(states[i : i + 32]) for i in range(0, len(states), 32)]).cpu()


def fit_value(
    targets: ValueTargets,
    validation: ValueTargets,
    max_value: float,
    settings: BaselineSettings,
    device: torch.device,
    patience: float = math.inf,
) -> ValueEstimator:
    """Regress on `targets`, and keep the epoch with the least error on `validation`."""
    estimator = ValueEstimator(targets, max_value).to(device)
    optimizer = torch.optim.AdamW(estimator.parameters(), settings.value_lr)

    def error() -> float:
        return mse_loss(estimator.predict(validation.states), validation.rewards).item()

    least, best, best_epoch = error(), copy.deepcopy(estimator.state_dict()), 0
    for epoch in range(1, settings.value_epochs + 1):
        estimator.train()
        for indices in torch.randperm(len(targets.states)).split(settings.value_batch_size):
            batch = targets[indices.tolist()]
            optimizer.zero_grad()
            with torch.enable_grad():
                mse_loss(estimator(batch.states), batch.rewards.to(device)).backward()
            optimizer.step()
        if (now := error()) < least:
            least, best, best_epoch = now, copy.deepcopy(estimator.state_dict()), epoch
        if epoch - best_epoch >= patience:
            break
    estimator.load_state_dict(best)
    return estimator.eval()
