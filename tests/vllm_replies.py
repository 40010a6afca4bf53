"""One conversation with a vLLM server, which holds the mock and a real server to each other.

To record it anew, start `upweight serve` with VLLM_SERVER_DEV_MODE=1 and --max-model-len 512, and
run: python tests/vllm_replies.py URL ADAPTER
"""

import json
import sys
from pathlib import Path

import httpx2

from upweight.engine.sampler import SamplingParams
from upweight.sampling.generator import KeyedPrompt
from upweight.sampling.vllm.completions import ROUTE, sampling_request, scoring_request

FILE = Path(__file__).parent / "serving" / "recorded.json"
PROMPT = [1, 7, 5, 9]


def converse(url, adapter):
    """Each step's status and reply, by name. `adapter` is a folder that fits the server's model."""
    replies = {}

    def step(name, route, body=None):
        reply = httpx2.request(
            "GET" if body is None else "POST", url + route, json=body, timeout=600
        )
        text = reply.text.replace(str(adapter), "ADAPTER")
        is_json = reply.headers.get("content-type") == "application/json"
        replies[name] = {
            "status": reply.status_code,
            "reply": json.loads(text) if is_json else text,
        }
        return replies[name]["reply"]

    def sampling(model, stop_ids=(), tokens=3, temperature=1.0, samples=2):
        params = SamplingParams(tokens, temperature, samples)
        return sampling_request(KeyedPrompt(PROMPT, [0]), params, stop_ids) | {"model": model}

    base = step("models", "/v1/models")["data"][0]
    name, loading = base["id"], {"lora_name": "trained", "lora_path": str(adapter)}
    step("health", "/health")
    step("sample", ROUTE, sampling(name))
    greedy = step("greedy", ROUTE, sampling(name, temperature=0.0, samples=1))
    first = greedy["choices"][0]["token_ids"][:1]
    step("stop", ROUTE, sampling(name, first, temperature=0.0, samples=1))
    step("too long", ROUTE, sampling(name, tokens=base["max_model_len"] + 1))
    step(
        "no room", ROUTE, sampling(name, samples=1) | {"prompt": [5] * (base["max_model_len"] - 1)}
    )
    step("score", ROUTE, scoring_request(PROMPT) | {"model": name})
    step("tokenize", "/tokenize", {"model": name, "prompt": "a film", "add_special_tokens": False})
    step("unknown model", ROUTE, sampling("trained"))
    step("load nothing", "/v1/load_lora_adapter", loading | {"lora_path": f"{adapter}/nothing"})
    step("load", "/v1/load_lora_adapter", loading)
    step("load twice", "/v1/load_lora_adapter", loading)
    step("models with adapter", "/v1/models")
    step("unload", "/v1/unload_lora_adapter", {"lora_name": "trained"})
    step("unload twice", "/v1/unload_lora_adapter", {"lora_name": "trained"})
    reloading = {"method": "reload_weights", "kwargs": {"weights_path": base["root"]}}
    step("reload", "/collective_rpc", reloading)
    step("reset", "/reset_prefix_cache", {})
    step("no route", "/nothing", {})
    return replies


def recorded():
    return json.loads(FILE.read_text("utf-8"))


def outline(value, key=""):
    """What does not depend on the model: keys, types, lengths, statuses and why answers ended."""
    if key in ("status", "finish_reason", "index", "success", "prompt_token_ids"):
        return value
    if isinstance(value, dict):
        by_token = key == "top_logprobs"
        return len(value) if by_token else {k: outline(v, k) for k, v in value.items()}
    if isinstance(value, list):
        return [outline(item, key) for item in value]
    return type(value).__name__


if __name__ == "__main__":
    steps = converse(sys.argv[1], Path(sys.argv[2]).absolute()).items()
    lines = (f"  {json.dumps(name)}: {json.dumps(step)}" for name, step in steps)
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")
