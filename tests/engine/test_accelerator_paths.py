"""What an accelerator gets, run on a CPU: fused kernels, joined copies and checksums."""

import logging
from dataclasses import asdict

import pytest
import tiny
import torch
from torch._dynamo import register_backend

from upweight.engine.kernels.devices import Kernels
from upweight.engine.kernels.fusion import Fusion
from upweight.engine.kernels.transfer import upload
from upweight.engine.sampler import SamplingParams
from upweight.models import fingerprint as digests
from upweight.models.storage import digests as stored_digests

GROUPS = tiny.groups((9, 7, 1, 3), (2, 6))
CPU = torch.device("cpu")
graph_runs = []


@register_backend
def counting(graph, _):
    """A backend that needs no compiler, and shows which traced functions ran."""
    names = {str(node.target) for node in graph.graph.nodes}
    return lambda *args: graph_runs.append(" ".join(names)) or graph(*args)


@pytest.fixture
def like_cuda(kernels, caplog):
    kernels(**asdict(Kernels(compiler="counting")))
    caplog.set_level(logging.INFO, "upweight")
    graph_runs.clear()


@pytest.mark.parametrize(
    ("architecture", "train", "dtype"),
    [
        ("llama", {"lora_rank": 2, "activation_checkpointing": True}, "float32"),
        ("qwen3", {"lora_rank": 0}, "bfloat16"),
        ("gemma2", {"lora_rank": 0}, "float32"),
        ("phi3", {"lora_rank": 2}, "bfloat16"),
        ("gemma4_text", {"lora_rank": 2}, "float32"),
        ("gpt_oss", {"lora_rank": 2}, "float32"),
    ],
)
def test_fused_kernels_give_the_plain_engines_numbers(
    tmp_path, like_cuda, caplog, architecture, train, dtype
):
    folder, outcomes = tiny.save(tmp_path, architecture), []
    for engine in ("auto", "plain"):
        policy = tiny.policy(folder, train, engine=engine, dtype=dtype)
        tiny.nudge(policy.model)
        rows = policy.logprobs(GROUPS, temperature=0.7)
        outcomes.append((rows, tiny.gradients(policy.model, rows)))
    tiny.assert_close(*outcomes, tolerance=1e-4 if dtype == "float32" else 0.15)
    assert "Not using" not in caplog.text
    is_gated, is_rotated = architecture not in ("phi3", "gpt_oss"), architecture != "gemma4_text"
    marks = {"cat": is_rotated, "_backward": is_gated, "expm1": True}
    assert {mark: any(mark in graph for graph in graph_runs) for mark in marks} == marks


def test_the_static_decoder_draws_the_same_through_fused_kernels(llama, like_cuda, caplog):
    prompts, keys, drawn = [group.prompt for group in GROUPS], [[0], [1]], []
    for engine in ("static", "plain"):
        policy = tiny.policy(llama, {"lora_rank": 2}, engine=engine)
        tiny.nudge(policy.model)
        groups = policy.sample(prompts, keys, SamplingParams(max_tokens=6, samples=2))
        drawn.append([list(one.ids) for group in groups for one in group])
    assert drawn[0] == drawn[1]
    assert graph_runs and "Not using" not in caplog.text


def broken(_):
    raise RuntimeError("no compiler\nand a long trace")


@pytest.mark.parametrize(
    ("fused", "notice"), [(torch.cos, "other numbers"), (broken, "RuntimeError: no compiler")]
)
def test_a_kernel_that_differs_or_fails_is_left_out_with_one_notice(
    like_cuda, caplog, fused, notice
):
    fusion, x = Fusion("sine", torch.sin, fused, compiles=False), torch.arange(4.0)
    assert all(fusion(x).equal(x.sin()) for _ in range(2))
    [message] = caplog.messages
    assert message.startswith("Not using the fused sine") and message.endswith(notice)


def test_a_kernel_is_judged_only_on_numbers_that_can_show_a_fault(like_cuda, caplog):
    fusion = Fusion("double", lambda x: 2 * x, lambda x: 3 * x, compiles=False)
    fusion(torch.zeros(2)), fusion(torch.tensor([1, torch.inf]))
    assert not caplog.messages
    assert fusion(torch.ones(2)).tolist() == [2, 2]


def test_tensors_of_any_type_and_shape_arrive_in_one_copy(like_cuda):
    matrix = torch.randn(3, 5)
    tensors = [matrix > 0, torch.arange(3), matrix.T, matrix[1:2, 2], torch.zeros(0).long()]
    copies = upload(tensors, CPU)
    torch.testing.assert_close(copies, tensors, rtol=0, atol=0)
    assert len({one.untyped_storage().data_ptr() for one in copies}) == 1
    assert all(one.is_meta for one in upload(tensors, torch.device("meta")))


def test_a_fingerprint_sums_frozen_weights_once_and_sees_every_change(llama, like_cuda, spy):
    policy, twin = (tiny.policy(llama, {"lora_rank": rank}) for rank in (2, 4))
    copied, summed = spy(stored_digests, "weights_digest"), spy(digests, "_checksum")
    seen = [digests.fingerprint(policy)]
    assert seen == [digests.fingerprint(twin)]
    summed.clear()
    for seed in range(2):
        tiny.nudge(policy.model, seed)
        seen.append(digests.fingerprint(policy))
    assert summed and all(call.args[0].requires_grad for call in summed)
    frozen = policy.model.get_input_embeddings().weight
    frozen[[0, 1]] = frozen[[1, 0]]
    seen.append(digests.fingerprint(policy))
    frozen.neg_()
    seen.append(digests.fingerprint(policy))
    assert len(set(seen)) == 5 and not copied
