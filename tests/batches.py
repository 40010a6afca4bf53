"""Short ways to make a batch by hand, and to take a method's loss on it."""

import torch

from upweight.losses.batch import Batch
from upweight.methods.registry import registered


def batch(logprobs, mask=None, advantages=None, **fields):
    """Advantages may be given for each completion."""
    mask = torch.ones_like(logprobs, dtype=torch.bool) if mask is None else mask
    advantages = torch.ones(len(mask)) if advantages is None else advantages
    by_token = advantages.reshape(len(mask), -1).expand_as(mask)
    return Batch(logprobs, mask, by_token, **{"old_logprobs": logprobs.detach()} | fields)


def loss_of(name, given, **settings):
    """With the method's own defaults for the settings that are not given."""
    method = registered()[name]
    usual = {k: v for k, v in method.defaults_for({}).items() if k in method.settings.model_fields}
    return method.loss(given, method.settings.parse(usual | settings))


def gradient(loss, leaf):
    return torch.autograd.grad(loss.total, leaf)[0].flatten().tolist()
