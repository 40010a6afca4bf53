"""Against a real vLLM server on the CPU. `make test-vllm` installs one and runs this."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from itertools import product

import httpx2
import pytest
import toy
from launching import free_port
from vllm_replies import converse, outline, recorded

import upweight

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PATIENCE = 1800
"""Seconds for the server to start."""
ON_THIS_CPU_ALONE = {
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
    """`upweight serve`, in a process group that can be killed whole."""

    def __init__(self, log):
        self._log, self._port = log, free_port()
        self.url = f"http://127.0.0.1:{self._port}"

    def start(self):
        command = [sys.executable, "-m", "upweight", "serve", MODEL, "--port", str(self._port)]
        command += ["--python", os.environ["VLLM_PYTHON"], "--", "--enforce-eager"]
        command += ["--max-model-len", "512", "--dtype", "bfloat16"]
        # With the routes for all weights too, so that one server does for every test.
        variables = os.environ | ON_THIS_CPU_ALONE | {"VLLM_SERVER_DEV_MODE": "1"}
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


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    started = RealServer(tmp_path_factory.mktemp("vllm") / "server.log")
    started.start()
    try:
        started.wait()
        yield started
    finally:
        started.kill()


def asked(things):
    questions = (f"{opening} {thing}." for thing, opening in product(things, OPENINGS))
    return [{"prompt": [{"role": "user", "content": question}]} for question in questions]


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
    print(f"\n{run.summary['verdict']}\nSampling gap: {min(gaps):.3f} to {max(gaps):.3f}")
    assert run.summary["gain"]["low"] > 0
    assert len(gaps) == 12 and max(gaps) < 0.1
    log = (run.path / "train.log").read_text()
    assert "cannot be reached" in log and "is back" in log


def test_it_still_answers_as_recorded(server, run):
    replies = converse(server.url, run.model)
    for name, step in recorded().items():
        assert outline(replies[name]) == outline(step), json.dumps(replies[name])


def test_it_takes_all_weights_and_scores_as_a_teacher(server, tmp_path):
    given = SMALL | {"data": asked(THINGS[:2]), "test": "none", "batch_size": 4, "steps": 2}
    address = f"vllm:{server.url}"
    whole = {"method": "grpo", "reward": commas, "samples": 4, "lora_rank": 0, "lr": 1e-4}
    last = toy.updates(upweight.train(**given | whole, generator=address, out=tmp_path / "all"))[-1]
    print(f"\nAll weights: sampling gap {last['sampling_gap']:.3f}, KL {last['kl']:.2f} an answer")
    assert last["sampling_gap"] < 0.1 and abs(last["kl"]) > 1

    # The server has its own weights again, and so the student is its own teacher.
    taught = upweight.train(**given, method="distill", teacher=address, out=tmp_path / "taught")
    assert abs(toy.updates(taught)[0]["teacher_kl"]) < 0.05
