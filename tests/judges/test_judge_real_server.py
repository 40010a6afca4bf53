"""The HTTP judge against `transformers serve`. So small a model is no judge: it tests the wire."""

import socket
import subprocess
import sys
import time
from collections import Counter

import pytest
from huggingface_hub import snapshot_download
from launching import PATIENCE, free_port

from upweight.data.records import Answer
from upweight.errors import UserError
from upweight.rewards.base import Failure
from upweight.rewards.judged import judge_reward
from upweight.runtime.cache import Cache
from upweight.settings.rewards import RewardSettings

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ANSWERS = [Answer("What is the capital of France?", text) for text in ("Paris.", "A cheese.")]


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    port, log = free_port(), tmp_path_factory.mktemp("server") / "log"
    snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", MODEL]
    options = ["--host", "127.0.0.1", "--port", str(port), "--device", "cpu", "--dtype", "float32"]
    with (
        log.open("w") as output,
        subprocess.Popen(command + options, stdout=output, stderr=output) as server,
    ):
        try:
            deadline = time.monotonic() + PATIENCE
            while not listens(port):
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def judge(url):
    flags = {"judge_model": MODEL, "judge_reply_tokens": 24, "judge_timeout": PATIENCE}
    settings = RewardSettings.parse({"reward": f"judge:{url}", **flags})
    return judge_reward(settings.reward[0], settings, Cache(None), "cpu")


def test_a_real_server_is_asked_counted_and_told_from_a_wrong_address(url):
    reward = judge(f"{url}/v1")
    results = reward.score(ANSWERS)
    failed = [result for result in results if isinstance(result, Failure)]
    assert all(0 <= result <= 1 for result in results if result not in failed)
    assert all(one.reason.startswith(("gave", "was cut off", "refused")) for one in failed)
    spent = Counter(reward.usage())
    assert (spent["calls"], spent["failed"]) == (2, len(failed))
    assert spent["tokens"] > 100

    reward.score(ANSWERS)
    assert (Counter(reward.usage()) - spent)["calls"] == len(failed)
    with pytest.raises(UserError, match="usually ends in /v1"):
        judge(url).score(ANSWERS)
