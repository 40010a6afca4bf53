"""A stand-in for `vllm serve` on loopback: plain transformers, in the recorded replies' forms."""

import copy
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from vllm_replies import recorded

from upweight.sampling.vllm import pool

RECORDED = recorded()
MAX_LENGTH = 512


def reply(step, **changes):
    found = copy.deepcopy(RECORDED[step])
    return found["status"], found["reply"] | changes if changes else found["reply"]


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        mock, size = self.server, int(self.headers["Content-Length"] or 0)
        body = json.loads(self.rfile.read(size)) if size else {}
        mock.before(self.path, body)
        if mock.is_down:
            return  # The connection closes without a reply.
        with mock.lock, torch.no_grad():
            mock.calls.append((self.path, body))
            is_allowed = not mock.key or self.headers["Authorization"] == f"Bearer {mock.key}"
            status, content = mock.route(self.path, body) if is_allowed else (401, {})
        self.send_response(status)
        is_text = isinstance(content, str)
        self.send_header("Content-Type", "text/plain" if is_text else "application/json")
        self.end_headers()
        self.wfile.write((content if is_text else json.dumps(content)).encode())

    do_GET = do_POST = answer

    def log_message(self, *args):
        pass


class MockVLLM(ThreadingHTTPServer):
    """`faults` names what it does wrong. `before` is called with each request's route and body."""

    request_queue_size = 256

    def __init__(self, model, *faults):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.address, self.name, self.faults = f"vllm:{self.url}", model, faults
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        self.original = transformers.AutoModelForCausalLM.from_pretrained(model).eval()
        self.calls, self.lock, self.key = [], threading.Lock(), None
        self.before = lambda route, body: None
        self.restart()

    def restart(self):
        self.is_down, self.models = False, {self.name: self.original}
        self.version, self.aliases = "default", []

    def sampled(self):
        """The requests for answers, without the checks of its log-probs."""
        return [body for _, body in self.calls if body.get("stop_token_ids")]

    def route(self, path, body):
        if path == "/v1/models":
            base, adapter = reply("models with adapter")[1]["data"]
            cards = [adapter | {"id": name} for name in self.models if name != self.name]
            own = [base | {"id": name, "root": self.name} for name in (self.name, *self.aliases)]
            return reply("models", data=[*own, *cards])
        if path == "/weight_info" and not {"no dev mode", "no versions"} & set(self.faults):
            return 200, {"weight_version": self.version}
        if path == "/update_weight_version":
            self.version = body["new_version"]
            return 200, {"success": True, "new_version": self.version}
        if path in ("/v1/completions", "/tokenize") and body["model"] not in self.models:
            return reply("unknown model")
        if path == "/v1/completions":
            return self.complete(self.models[body["model"]], body)
        if path == "/tokenize":
            tokens = self.tokenizer(body["prompt"], add_special_tokens=False)["input_ids"]
            return reply("tokenize", tokens=tokens, count=len(tokens))
        if path == "/v1/load_lora_adapter" and "no lora" not in self.faults:
            return self.load(body["lora_name"], Path(body["lora_path"]))
        if path == "/v1/unload_lora_adapter":
            return reply("unload" if self.models.pop(body["lora_name"], None) else "unload twice")
        if path == "/collective_rpc" and "no dev mode" not in self.faults:
            weights = load_file(Path(body["kwargs"]["weights_path"], "model.safetensors"))
            self.models[self.name] = model = copy.deepcopy(self.models[self.name])
            # As on a CPU, where even a tied head is a copy that changes only when it is named.
            model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
            assert not model.load_state_dict(weights, strict=False).unexpected_keys
            return reply("reload")
        return reply({"/health": "health", "/reset_prefix_cache": "reset"}.get(path, "no route"))

    def load(self, name, folder):
        if name in self.models:
            return reply("load twice")
        if not folder.is_dir():
            return reply("load nothing")
        config = json.loads((folder / "adapter_config.json").read_text())
        weights = load_file(folder / "adapter_model.safetensors")
        self.models[name] = model = copy.deepcopy(self.original)
        for key in () if "ignores adapters" in self.faults else weights:
            if key.endswith(".lora_A.weight"):
                update = weights[key.replace("lora_A", "lora_B")] @ weights[key]
                weight = key.removeprefix("base_model.model.").replace(".lora_A", "")
                model.get_parameter(weight).add_(update, alpha=config["lora_alpha"] / config["r"])
        return reply("load")

    def complete(self, model, body):
        prompt, count = body["prompt"], body.get("n", 1)
        assert len(body.get("stop", ())) <= 4
        if body["max_tokens"] > MAX_LENGTH:
            return reply("too long")
        if "prompt_logprobs" in body:
            status, content = reply("score")
            [choice], rows = content["choices"], model(torch.tensor([prompt])).logits[0]
            [form] = choice["prompt_logprobs"][1].values()
            scored = zip(prompt[1:], rows.log_softmax(-1).tolist(), strict=False)
            found = [{str(token): form | {"logprob": row[token]}} for token, row in scored]
            choice |= {"prompt_token_ids": prompt, "prompt_logprobs": [None, *found]}
            return status, content
        ids, logprobs = torch.tensor([prompt] * count), []
        draws = [torch.Generator().manual_seed(body["seed"] + index) for index in range(count)]
        for _ in range(min(body["max_tokens"], MAX_LENGTH - len(prompt))):
            logits = raw = model(ids).logits[:, -1]
            for token, bias in body.get("logit_bias", {}).items():
                logits[:, int(token)] += bias
            if "rounds badly" in self.faults:
                logits = logits + 0.1 * torch.arange(logits.shape[1]).sin()
            if temperature := body["temperature"]:
                logits = logits / temperature
                if body["top_k"]:
                    logits[logits < logits.topk(body["top_k"]).values[:, -1:]] = -torch.inf
                rows = zip(logits.softmax(-1), draws, strict=True)
                tokens = torch.stack([row.multinomial(1, generator=draw) for row, draw in rows])
            else:
                tokens = logits.argmax(-1, keepdim=True)
            reported = raw if "raw logprobs" in self.faults else logits
            logprobs.append(reported.log_softmax(-1).gather(1, tokens))
            ids = torch.cat([ids, tokens], 1)
        rows = zip(ids[:, len(prompt) :].tolist(), torch.cat(logprobs, 1).tolist(), strict=True)
        return reply("sample", choices=[self.choice(body, n, *row) for n, row in enumerate(rows)])

    def choice(self, body, index, ids, logprobs):
        """It runs past stop strings, as vLLM may."""
        ends = [place + 1 for place, token in enumerate(ids) if token in body["stop_token_ids"]]
        ids = ids[: min(ends, default=len(ids))]
        form = reply("stop" if ends else "sample")[1]["choices"][0]
        by_token = {key: values[:1] * len(ids) for key, values in form["logprobs"].items()}
        by_token["token_logprobs"] = logprobs[: len(ids)]
        own = {"index": index, "token_ids": ids, "prompt_token_ids": body["prompt"]}
        return form | own | {"logprobs": by_token}

    def handle_error(self, request, address):
        """A client that has given up closes its socket."""


@pytest.fixture
def vllm(llama, monkeypatch):
    """`vllm(*faults, model=llama)` starts a server."""
    monkeypatch.setattr(pool, "FIRST_PAUSE", 0.001)
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    started = []

    def start(*faults, model=llama):
        started.append(server := MockVLLM(model, *faults))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return server

    yield start
    for server in started:
        server.shutdown()
        server.server_close()
