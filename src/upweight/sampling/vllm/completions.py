"""The requests to /v1/completions, and their replies. Only ids pass, never text."""

from collections.abc import Callable, Collection, Sequence

import numpy as np

from upweight.engine.sampler import Rollout, SamplingParams
from upweight.errors import UserError
from upweight.runtime.keys import redacted
from upweight.runtime.terminal import counted
from upweight.sampling.generator import KeyedPrompt
from upweight.sampling.vllm.server import TOO_LONG, Json, Unavailable

ROUTE = "/v1/completions"
_MOST_STOP_STRINGS = 4
"""vLLM takes no more. An answer that runs past one of the others is cut when it is read."""


def sampling_request(
    prompt: KeyedPrompt, params: SamplingParams, stop_ids: Collection[int]
) -> Json:
    """Spells out every setting, so that none of the server's own defaults applies."""
    seed = int(np.random.SeedSequence(list(prompt.key)).generate_state(1, np.uint64)[0])
    return {
        "prompt": _text_ids(prompt.ids),
        "n": params.samples,
        "seed": seed >> 2,  # vLLM adds each sample's number, and the sum must fit an int64.
        "max_tokens": params.max_tokens,
        "temperature": params.temperature,
        "top_k": params.top_k or 0,
        "top_p": params.top_p or 1.0,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "stop": list(params.stop[:_MOST_STOP_STRINGS]),
        "stop_token_ids": sorted(stop_ids),
        "ignore_eos": True,
        "logprobs": 0,
        "return_token_ids": True,
    }


def read_rollouts(
    reply: Json, params: SamplingParams, has_ended: Callable[[Sequence[int]], bool]
) -> list[Rollout]:
    rollouts = []
    choices = sorted(reply["choices"], key=lambda choice: choice["index"])
    if len(choices) != params.samples:
        raise ValueError(f"{len(choices)} of {counted(params.samples, 'answer')}")
    for choice in choices:
        if choice["finish_reason"] not in ("stop", "length"):
            reason = redacted(str(choice["finish_reason"]))
            raise Unavailable(f"A server broke off an answer ({reason}).")
        ids, logprobs = list(choice["token_ids"]), choice["logprobs"]["token_logprobs"]
        if not ids or len(ids) != len(logprobs):
            raise ValueError("a log-prob for each token")
        # vLLM looks for stop strings apart from decoding, which may have run ahead by then.
        while len(ids) > 1 and has_ended(ids[:-1]):
            ids.pop()
        logprobs = [float(logprob) for logprob in logprobs[: len(ids)]]
        stopped = choice["finish_reason"] == "stop" or has_ended(ids)
        if not stopped and len(ids) < params.max_tokens:
            length = counted(len(ids), "token")
            raise UserError(f"A server cut an answer off after {length}. {TOO_LONG}")
        # The mean surprise of sampled tokens is an unbiased estimate of the entropy.
        rollouts.append(Rollout(ids, logprobs, [-logprob for logprob in logprobs], stopped=stopped))
    return rollouts


def scoring_request(ids: Sequence[int]) -> Json:
    return {
        "prompt": _text_ids(ids),
        "max_tokens": 1,
        "prompt_logprobs": 0,
        "return_token_ids": True,
    }


def read_prompt_logprobs(reply: Json) -> list[float]:
    """Of each token of the prompt but the first."""
    choice = reply["choices"][0]
    scored = zip(choice["prompt_token_ids"][1:], choice["prompt_logprobs"][1:], strict=True)
    return [float(candidates[str(token)]["logprob"]) for token, candidates in scored]


def _text_ids(ids: Sequence[int]) -> list[int]:
    if min(ids) < 0:
        raise UserError("Images cannot be sent to vLLM. Sample and score such prompts locally.")
    return [int(token) for token in ids]
