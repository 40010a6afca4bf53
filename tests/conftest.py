"""Tiny models and toy data, made once for all tests. Nothing may write into them."""

import gc
import os
from dataclasses import replace
from types import SimpleNamespace

import pytest
import toy

from upweight.errors import UserError

# On tiny models a second thread only adds waiting, and one thread always rounds alike.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="Where the tests marked any_device run.")


def pytest_configure(config):
    if (name := config.getoption("device")) != "cpu":
        os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # or fp32 convolutions would keep three digits
        from upweight.engine.hardware import choose_device

        try:
            choose_device(name)
        except UserError as error:
            raise pytest.UsageError(str(error)) from error


def pytest_collection_finish():
    gc.freeze()  # Every run collects garbage, and would walk all of torch and transformers.


@pytest.fixture(autouse=True)
def device(request, monkeypatch):
    """Where `tiny.policy` and `toy.train` compute in this test."""
    if request.node.get_closest_marker("any_device"):
        monkeypatch.setattr(toy, "DEVICE", request.config.getoption("device"))
    return toy.DEVICE


@pytest.fixture(autouse=True)
def skill_questions(monkeypatch):
    """A tiny model answers none of them, so they are asked only by a test that puts them back."""
    from upweight.evaluation import skills

    questions = skills.QUESTIONS
    monkeypatch.setattr(skills, "QUESTIONS", {})
    return questions


def _model(architecture):
    @pytest.fixture(scope="session")
    def folder(tmp_path_factory):
        import tiny

        return tiny.save(tmp_path_factory.mktemp(architecture), architecture)

    return folder


def _data(rows):
    @pytest.fixture(scope="session")
    def file(tmp_path_factory):
        return toy.write(tmp_path_factory.mktemp("data") / f"{rows.__name__}.jsonl", rows())

    return file


gpt2, llama, t5 = map(_model, ("gpt2", "llama", "t5"))
toy_prompts, toy_logs, toy_pairs = map(_data, (toy.prompts, toy.logs, toy.pairs))


@pytest.fixture
def kernels(monkeypatch):
    """`kernels(**fields)` changes what every device gets, for this test."""
    from upweight.engine.kernels.devices import KERNELS

    def change(**fields):
        for device, usual in KERNELS.items():
            monkeypatch.setitem(KERNELS, device, replace(usual, **fields))

    return change


@pytest.fixture
def spy(monkeypatch):
    """`spy(owner, name)` gives a list that gains the arguments and result of each call."""

    def watch(owner, name):
        calls, original = [], getattr(owner, name)

        def recording(*args, **keywords):
            result = original(*args, **keywords)
            calls.append(SimpleNamespace(args=args, result=result))
            return result

        monkeypatch.setattr(owner, name, recording)
        return calls

    return watch
