import pytest
import toy
from using import base, shell  # noqa: F401
from vllm_mock import vllm  # noqa: F401


@pytest.fixture
def train(llama, toy_prompts, tmp_path):
    def run(out="run", **settings):
        usual = {"method": "grpo", "reward": toy.reward, "batch_size": 2, "samples": 4, "steps": 3}
        usual |= {"model": llama, "data": toy_prompts, "val": "none", "test": "none", "lr": 0.01}
        return toy.train(tmp_path / out, **usual | settings)

    return run
