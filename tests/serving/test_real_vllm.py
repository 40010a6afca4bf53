"""Against a real vLLM server on the CPU. `make test-vllm` installs one and runs this."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from itertools import product

import httpx2
import pytest
import toy
from launching import free_port
from using import rows
from vllm_replies import converse, outline, recorded

import upweight
from upweight.cli.app import main
from upweight.engine.hardware import Hardware
from upweight.settings.model import ModelSettings

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DTYPE = str(Hardware.choose(ModelSettings(model=MODEL, device="cpu")).dtype).removeprefix("torch.")
"""As the trainer chooses: bfloat16 only where the processor has instructions for it."""
ROUNDING = {"float32": 0.001, "bfloat16": 0.1}[DTYPE]
"""In nats a token."""
PATIENCE = 1800
"""Seconds for the server to start."""
ON_THIS_CPU_ALONE = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
}
OPENINGS = ["Describe", "Tell me about", "What do you know about"]
THINGS = ["rivers", "cats", "rain", "bread", "trains", "music", "winter", "bees", "chess"]
THINGS += ["tea", "owls", "maps", "salt", "glass"]
THINGS += ["rice", "boats", "sleep", "snow", "kites", "lamps", "frogs", "wool", "caves", "honey"]
SMALL = {"model": MODEL, "max_prompt_tokens": 64, "max_completion_tokens": 12, "val": "none"}

pytestmark = pytest.mark.skipif("VLLM_PYTHON" not in os.environ, reason="run by make test-vllm")


class RealServer:
    """A server in a process group that can be killed whole."""

    def __init__(self, command, log):
        self._command, self._log, self._port = command, log, free_port()
        self.url = f"http://127.0.0.1:{self._port}"

    def start(self):
        command = [*self._command, "--host", "127.0.0.1", "--port", str(self._port)]
        command += ["--enforce-eager", "--max-model-len", "512", "--dtype", DTYPE]
        # The recorded replies include the routes for all weights.
        variables = os.environ | ON_THIS_CPU_ALONE | {"VLLM_SERVER_DEV_MODE": "1"}
        variables.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each of its processes compiles torch.
        with self._log.open("a") as log:
            self._process = subprocess.Popen(
                command, env=variables, stdout=log, stderr=log, start_new_session=True
            )

    def wait(self):
        for _ in range(PATIENCE):
            assert self._process.poll() is None, self._log.read_text()[-3000:]
            with suppress(httpx2.TransportError):
                return httpx2.get(f"{self.url}/health").raise_for_status()
            time.sleep(1)
        raise AssertionError("the server does not start")

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


@contextmanager
def running(command, folder):
    started = RealServer(command, folder / "server.log")
    started.start()
    try:
        started.wait()
        yield started
    finally:
        started.kill()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with running(upweight_serve(MODEL, "--"), tmp_path_factory.mktemp("vllm")) as started:
        yield started


def upweight_serve(*words):
    python = os.environ["VLLM_PYTHON"]
    return [sys.executable, "-m", "upweight", "serve", "--python", python, *words]


def asked(things):
    questions = (f"{opening} {thing}." for thing, opening in product(things, OPENINGS))
    return [{"prompt": [{"role": "user", "content": question}]} for question in questions]


CHATS = asked(THINGS[-2:])


def commas(completions):
    """Up to three count."""
    return [min(answer[0]["content"].count(","), 3) / 3 for answer in completions]


@pytest.fixture(scope="module")
def run(server, tmp_path_factory):
    def kill_and_restart(row):
        if row["step"] == 4:
            server.kill()
            server.start()

    return upweight.train(
        **SMALL,
        method="grpo",
        generator=f"vllm:{server.url}",
        server_retries=PATIENCE // 30,
        data=asked(THINGS[:16]),
        test=asked(THINGS[16:]),
        reward=commas,
        batch_size=3,
        samples=8,
        steps=12,
        lr=1e-3,
        eval_temperature=1,
        eval_samples=2,
        callbacks=[kill_and_restart],
        out=tmp_path_factory.mktemp("grpo") / "run",
    )


def test_grpo_gains_on_held_out_prompts_though_the_server_is_killed(run):
    gaps = [row["sampling_gap"] for row in toy.updates(run)]
    print(f"\n{run.summary['verdict']}\nSampling gap: {min(gaps):.2g} to {max(gaps):.2g}")
    assert run.summary["gain"]["low"] > 0
    assert len(gaps) == 12 and max(gaps) < ROUNDING
    log = (run.path / "train.log").read_text()
    assert "cannot be reached" in log and "is back" in log


def test_it_still_answers_as_recorded(server, run):
    replies = converse(server.url, run.model)
    for name, step in recorded().items():
        assert outline(replies[name]) == outline(step), json.dumps(replies[name])


@pytest.fixture(scope="module")
def merged(run, tmp_path_factory):
    """The run as a whole model, and a server for it without LoRA."""
    out = tmp_path_factory.mktemp("merged") / "exported"
    main(["export", str(run), "--merge", "--out", str(out)])
    command = upweight_serve(out, "--lora-rank", "0", "--", "--served-model-name", "tuned")
    with running(command, out.parent) as started:
        yield out, started


@pytest.fixture(scope="module")
def greedy(run, tmp_path_factory):
    """upweight's own answers to CHATS: the run's, and the starting model's."""

    def answers(model):
        out = tmp_path_factory.mktemp("answers") / "answers.jsonl"
        upweight.generate(model=model, data=CHATS, max_completion_tokens=12, out=out)
        return [row["completion"] for row in rows(out)]

    return answers(run), answers(MODEL)


def assert_answers_as_the_run(server, greedy):
    def answer(chat):
        body = {"model": "tuned", "messages": chat["prompt"], "temperature": 0, "max_tokens": 12}
        reply = httpx2.post(f"{server.url}/v1/chat/completions", json=body, timeout=PATIENCE)
        return reply.raise_for_status().json()["choices"][0]["message"]["content"]

    served = list(map(answer, CHATS))
    trained, untrained = (sum(map(str.__eq__, served, own)) for own in greedy)
    print(f"\nOf {len(CHATS)} answers, {trained} are the run's and {untrained} the start's.")
    # In bfloat16, rounding may turn a greedy answer.
    assert trained > len(CHATS) / 2 > untrained


def test_a_merged_export_answers_as_the_run(merged, greedy):
    assert_answers_as_the_run(merged[1], greedy)


def test_it_takes_all_weights_and_scores_as_a_teacher(merged, tmp_path):
    model, server = merged
    given = SMALL | {"model": model, "data": asked(THINGS[:2]), "test": "none", "batch_size": 2}
    address = f"vllm:{server.url}"
    # At this rate, one layer that the server fails to reload shows in float32.
    whole = {"method": "grpo", "reward": "length", "lora_rank": 0, "lr": 6e-4, "steps": 2}
    run = upweight.train(**given | whole, samples=4, generator=address, out=tmp_path / "all")
    last = toy.updates(run)[-1]
    print(f"\nAll weights: sampling gap {last['sampling_gap']:.2g}, KL {last['kl']:.2f} an answer")
    assert last["sampling_gap"] < ROUNDING and abs(last["kl"]) > 1

    # The server has its own weights again, and so the student is its own teacher.
    run = upweight.train(**given, method="distill", teacher=address, steps=1, out=tmp_path / "own")
    [first] = toy.updates(run)
    print(f"KL to itself as a teacher: {first['teacher_kl']:.2g}")
    assert abs(first["teacher_kl"]) < ROUNDING / 2


def test_an_exported_adapter_answers_as_the_run(run, greedy, tmp_path):
    main(["export", str(run), "--out", str(out := tmp_path / "adapter")])
    command = [os.environ["VLLM_PYTHON"], "-m", "vllm.entrypoints.openai.api_server"]
    command += ["--model", MODEL, "--enable-lora", "--lora-modules", f"tuned={out}"]
    with running([*command, "--chat-template", out / "chat_template.jinja"], tmp_path) as server:
        assert_answers_as_the_run(server, greedy)


def test_distilling_a_larger_model_lowers_held_out_kl(tmp_path):
    """It needs no server, but is too slow for the usual tests."""
    run = upweight.train(
        **SMALL,
        method="distill",
        teacher="HuggingFaceTB/SmolLM2-360M-Instruct",
        data=asked(THINGS[:16]),
        test=asked(THINGS[16:]),
        batch_size=3,
        steps=10,
        lr=5e-4,
        eval_samples=2,
        eval_temperature=1,
        out=tmp_path / "run",
    )
    print(f"\n{run.summary['verdict']}")
    assert run.summary["intervals"]["teacher_kl_change"]["high"] < 0
