"""A frozen model as a reward: a classifier's score, or the cosine between two embeddings."""

import logging
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from upweight.data.records import Answer
from upweight.errors import UserError
from upweight.models.storage.source import read_json
from upweight.rewards import encoding
from upweight.rewards.base import UNIT, ModelReward, Reward
from upweight.rewards.checkpoints import load_classifier, load_embedder, loading
from upweight.rewards.encoding import Encoded, encode_text, turn_end
from upweight.rewards.runner import Runner, token_limit
from upweight.rewards.texts import render
from upweight.runtime.cache import Cache, digest
from upweight.runtime.terminal import counted, inflected
from upweight.settings.rewards import RewardSpec
from upweight.settings.stored import model_folder

_POOLING = {"mean_tokens": "mean", "cls_token": "cls"}
SATURATING_LOGIT = 5.0
"""Beyond this, the sigmoid is within 0.007 of 0 or 1."""

log = logging.getLogger(__name__)


def model_reward(spec: RewardSpec, setup: ModelReward, cache: Cache, device: str) -> Reward:
    if spec.kind == "text_sim":
        return _similarity_reward(spec, setup, cache, device)
    model, tokenizer = load_classifier(setup.model, spec.dtype)
    config = model.config
    limit = token_limit(model, spec.max_tokens, setup.usual_tokens or tokenizer.model_max_length)
    index = _label_index(config, setup)
    if config.num_labels > 1:
        log.info("Reward %s scores the class %r.", spec.name, config.id2label[index])
    problem = getattr(config, "problem_type", None)
    raw = spec.output == "logit" or (spec.output is None and problem == "regression")
    independent = config.num_labels == 1 or problem in ("multi_label_classification", "regression")
    run = Runner(model, encoding.classifier_logits, "logits", cache, device)
    given = [text for text in (setup.template, setup.pair_template) if text is not None]
    stored = encoding.stored_templates(config)
    templates = given or stored
    has_warned = False

    def score(answers: Sequence[Answer]) -> list[float]:
        nonlocal has_warned
        encoded = [encoding.encode_answer(tokenizer, one, limit, templates) for one in answers]
        scores = torch.tensor(run(encoded), dtype=torch.float64)
        if independent and not raw and not has_warned:
            has_warned = _warn_if_saturated(spec.name, scores[:, index])
        if not raw:
            scores = scores.sigmoid() if independent else scores.softmax(-1)
        return scores[:, index].tolist()

    reading = (tokenizer.get_vocab(), tokenizer.chat_template, limit, *stored)
    return Reward(score, None if raw else UNIT, digest(run.fingerprint, reading))


def _warn_if_saturated(name: str, logits: Tensor) -> bool:
    saturated = logits.abs() > SATURATING_LOGIT
    if saturated.double().mean() < 0.5:
        return False
    log.warning(
        f"Reward {name} saturates its sigmoid: {saturated.sum():,} of "
        f"{counted(len(logits), 'logit')} {inflected(int(saturated.sum()), 'is', 'are')} beyond "
        f"±{SATURATING_LOGIT:g} (from {logits.min():.1f} to {logits.max():.1f}), so better and "
        "worse answers get almost the same score. Give the reward output=logit."
    )
    return True


def _label_index(config: PreTrainedConfig, setup: ModelReward) -> int:
    indices = {str(index): index for index in range(config.num_labels)}
    indices |= {str(name).lower(): index for index, name in config.id2label.items()}
    if setup.label is not None:
        wanted = [setup.label]
    elif config.num_labels == 1:
        wanted = [0]
    else:
        wanted = [*setup.labels, "positive", "pos", *([1] if config.num_labels == 2 else [])]
    for label in wanted:
        if str(label).lower() in indices:
            return indices[str(label).lower()]
    problem = "has several classes" if setup.label is None else f"has no label {setup.label!r}"
    raise UserError(
        f"{setup.model} {problem}. Choose one, with hf:MODEL:LABEL or label=LABEL, from "
        f"{', '.join(map(str, config.id2label.values()))}."
    )


def _similarity_reward(spec: RewardSpec, setup: ModelReward, cache: Cache, device: str) -> Reward:
    source = model_folder(setup.model)
    with loading(setup.model):
        pooling = _pooling(source)
        model, tokenizer = load_embedder(source, spec.dtype)
        options = read_json(source, "sentence_bert_config.json") or {}
    usual = options.get("max_seq_length") or tokenizer.model_max_length
    limit = token_limit(model, spec.max_tokens, usual)
    run = Runner(model, partial(_embed, pooling=pooling), pooling, cache, device)

    def embed(template: str | None, answers: Sequence[Answer]) -> Tensor:
        texts = [render(str(template), answer, turn_end(tokenizer)) for answer in answers]
        return torch.tensor(run([encode_text(tokenizer, t, limit, keep="start") for t in texts]))

    def score(answers: Sequence[Answer]) -> list[float]:
        first, second = embed(setup.template, answers), embed(setup.pair_template, answers)
        return torch.cosine_similarity(first, second).clamp(-1, 1).tolist()

    return Reward(score, (-1.0, 1.0), digest(run.fingerprint, tokenizer.get_vocab(), limit))


def _embed(model: PreTrainedModel, encoded: Sequence[Encoded], pooling: str) -> Tensor:
    inputs = encoding.pad(encoded, getattr(model.config, "pad_token_id", None) or 0, model.device)
    states = model(**inputs).last_hidden_state.float()
    if pooling == "cls":
        return states[:, 0]
    real = inputs["attention_mask"].bool().unsqueeze(-1)
    return states.masked_fill(~real, 0).sum(1) / real.sum(1)


def _pooling(source: str) -> str:
    """The pooling that a sentence-transformers model declares. Other encoders get the mean."""
    steps = []
    for module in read_json(source, "modules.json") or []:
        kind = module["type"].rpartition(".")[2]
        if kind == "Pooling":
            config = read_json(source, f"{module['path']}/config.json") or {}
            flags = [key for key, on in config.items() if key.startswith("pooling_mode_") and on]
            modes = [flag.removeprefix("pooling_mode_") for flag in flags]
            steps += [_POOLING.get(m, m) for m in modes] or [config.get("pooling_mode", "mean")]
        elif kind not in ("Transformer", "Normalize"):
            steps.append(kind)
    if steps not in ([], ["mean"], ["cls"]):
        raise UserError(
            f"text_sim runs embedders with mean or CLS pooling alone, but {source} uses {steps}. "
            "Choose another model, or call this one from a FILE.py:FUNCTION reward."
        )
    return steps[0] if steps else "mean"
