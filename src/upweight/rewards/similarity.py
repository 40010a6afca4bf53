"""The cosine between two texts' sentence embeddings."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from upweight.data.records import Answer
from upweight.errors import UserError
from upweight.models.storage.source import read_json
from upweight.rewards.base import ModelReward, Reward
from upweight.rewards.checkpoints import load_embedder, loading
from upweight.rewards.encoding import Encoded, encode_text, pad, turn_end
from upweight.rewards.runner import Runner, token_limit
from upweight.rewards.texts import render
from upweight.runtime.cache import Cache, digest
from upweight.settings.rewards import RewardSpec
from upweight.settings.stored import model_folder

_POOLING = {"mean_tokens": "mean", "cls_token": "cls"}


def similarity_reward(spec: RewardSpec, plan: ModelReward, cache: Cache, device: str) -> Reward:
    source = model_folder(plan.model)
    with loading(plan.model):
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
        first, second = embed(plan.template, answers), embed(plan.pair_template, answers)
        return torch.cosine_similarity(first, second).clamp(-1, 1).tolist()

    return Reward(score, (-1.0, 1.0), digest(run.fingerprint, tokenizer.get_vocab(), limit))


def _embed(model: PreTrainedModel, encoded: Sequence[Encoded], pooling: str) -> Tensor:
    inputs = pad(encoded, getattr(model.config, "pad_token_id", None) or 0, model.device)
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
