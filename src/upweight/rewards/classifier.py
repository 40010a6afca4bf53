"""A sequence classifier as a reward. Most built-in rewards are settings on this one."""

import logging
from collections.abc import Sequence

import torch
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from upweight.data.records import Answer
from upweight.errors import UserError
from upweight.rewards.base import UNIT, ModelReward, Reward
from upweight.rewards.checkpoints import load_classifier
from upweight.rewards.encoding import (
    Encoded,
    classifier_logits,
    encode_answer,
    encode_pair,
    encode_text,
    turn_end,
)
from upweight.rewards.runner import Runner, token_limit
from upweight.rewards.texts import render
from upweight.runtime.cache import Cache, digest
from upweight.settings.rewards import RewardSpec

SATURATING_LOGIT = 5.0
"""Beyond this, the sigmoid is within 0.007 of 0 or 1."""

logger = logging.getLogger(__name__)


def classifier_reward(spec: RewardSpec, plan: ModelReward, cache: Cache, device: str) -> Reward:
    model, tokenizer = load_classifier(plan.model, spec.dtype)
    config = model.config
    limit = token_limit(model, spec.max_tokens, plan.usual_tokens or tokenizer.model_max_length)
    index = _label_index(config, plan)
    if config.num_labels > 1:
        logger.info("Reward %s scores the class %r.", spec.name, config.id2label[index])
    problem = getattr(config, "problem_type", None)
    raw = spec.output == "logit" or (spec.output is None and problem == "regression")
    independent = config.num_labels == 1 or problem in ("multi_label_classification", "regression")
    run = Runner(model, classifier_logits, "logits", cache, device)
    has_warned = False

    def score(answers: Sequence[Answer]) -> list[float]:
        nonlocal has_warned
        encoded = [_encode(tokenizer, plan, answer, limit) for answer in answers]
        scores = torch.tensor(run(encoded), dtype=torch.float64)
        if independent and not raw and not has_warned:
            has_warned = _warn_if_saturated(spec.name, scores[:, index])
        if not raw:
            scores = scores.sigmoid() if independent else scores.softmax(-1)
        return scores[:, index].tolist()

    reading = (tokenizer.get_vocab(), tokenizer.chat_template, limit)
    return Reward(score, None if raw else UNIT, digest(run.fingerprint, reading))


def _warn_if_saturated(name: str, logits: torch.Tensor) -> bool:
    saturated = logits.abs() > SATURATING_LOGIT
    if saturated.double().mean() < 0.5:
        return False
    logger.warning(
        "Reward %s saturates its sigmoid: %d of %d logits are beyond ±%g (from %.1f to %.1f), so "
        "better and worse answers get almost the same score. Give the reward output=logit.",
        *(name, saturated.sum(), len(logits), SATURATING_LOGIT, logits.min(), logits.max()),
    )
    return True


def _encode(
    tokenizer: PreTrainedTokenizerBase, plan: ModelReward, answer: Answer, limit: int
) -> Encoded:
    if plan.template is None:
        return encode_answer(tokenizer, answer, limit)
    eos = turn_end(tokenizer)
    text = render(plan.template, answer, eos)
    if plan.pair_template is None:
        return encode_text(tokenizer, text, limit)
    return encode_pair(tokenizer, text, render(plan.pair_template, answer, eos), limit)


def _label_index(config: PreTrainedConfig, plan: ModelReward) -> int:
    indices = {str(index): index for index in range(config.num_labels)}
    indices |= {str(name).lower(): index for index, name in config.id2label.items()}
    if plan.label is not None:
        wanted = [plan.label]
    elif config.num_labels == 1:
        wanted = [0]
    else:
        wanted = [*plan.labels, "positive", "pos", *([1] if config.num_labels == 2 else [])]
    for label in wanted:
        if str(label).lower() in indices:
            return indices[str(label).lower()]
    problem = "has several classes" if plan.label is None else f"has no label {plan.label!r}"
    raise UserError(
        f"{plan.model} {problem}. Choose one, with hf:MODEL:LABEL or label=LABEL, from "
        f"{', '.join(map(str, config.id2label.values()))}."
    )
