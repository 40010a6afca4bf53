import playing
import pytest
import toy
from using import base, shell  # noqa: F401
from vllm_mock import vllm  # noqa: F401


@pytest.fixture(scope="session")
def agent(tmp_path_factory):
    return playing.save_agent(tmp_path_factory.mktemp("agent"))


@pytest.fixture(scope="session")
def tasks(tmp_path_factory):
    return toy.write(tmp_path_factory.mktemp("data") / "tasks.jsonl", playing.tasks())
