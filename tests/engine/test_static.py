"""The decoder's static mode gives the other engines' samples, by a step that a GPU could replay."""

import logging
from dataclasses import replace
from functools import cache
from itertools import pairwise

import pytest
import tiny
import torch
from peft.tuners.lora import ParamWrapper
from reads import Reads
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from upweight.data.records import Example
from upweight.engine.causal import CausalEngine
from upweight.engine.choice import FAST_CAUSAL
from upweight.engine.decode import attention
from upweight.engine.decode.graphs import CheckedCapture
from upweight.engine.decode.step import DecodeStep
from upweight.engine.joined import fixed_bytes
from upweight.engine.sampler import SamplingParams, draw_in_blocks, first_above
from upweight.models import build
from upweight.models import decoding_budget as decoding
from upweight.models.fingerprint import fingerprint
from upweight.settings.model import ModelSettings

PROMPTS = [group.prompt for group in tiny.groups((7,), (1,), (3,), (12,), (5,), (3,))]
KEYS = [(1, place) for place in range(len(PROMPTS))]
WARM = SamplingParams(max_tokens=21, temperature=1.5, samples=3)
LORA = {"lora_rank": 2}
SIX_SLOTS = {"micro_batch_tokens": 10}


@pytest.fixture(autouse=True)
def slots_by_micro_batch(monkeypatch):
    """A GPU would have room for every row at once."""
    monkeypatch.setattr(decoding, "free_bytes", lambda _: None)


def static(folder, train=LORA, **settings):
    policy = tiny.policy(folder, train, engine="static", **settings)
    tiny.nudge(policy.model)
    return policy


def samples(policy, params=WARM, value_head=None, prompts=PROMPTS):
    groups = policy.sample(
        prompts, [(1, place) for place in range(len(prompts))], params, value_head
    )
    return [one for group in groups for one in group]


def assert_as_usual(policy, *asked, **named):
    """Compares with the decoder's other mode, which other tests hold to transformers."""
    ours, decoder = samples(policy, *asked, **named), policy.decoder.static
    policy.decoder.static = None
    theirs = samples(policy, *asked, **named)
    policy.decoder.static = decoder
    assert [(one.ids, one.stopped) for one in ours] == [(one.ids, one.stopped) for one in theirs]
    numbers = ([one.logprobs + one.entropies + one.values for one in s] for s in (ours, theirs))
    for actual, expected in zip(*numbers, strict=True):
        tiny.assert_close(torch.tensor(actual), torch.tensor(expected))
    return ours


def with_each_step(policy, wrap):
    """Run `wrap(step)` in the place of each graph."""
    policy.decoder.static.capture = lambda step, _: wrap(step)


class Operators(TorchDispatchMode):
    """Records every operator, with its arguments and result."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.calls.append((operator, args, kwargs or {}, result))
        return result

    @classmethod
    def of(cls, step):
        with cls() as operators:
            step()
        return operators.calls


def record(step, _):
    """Like a CUDA graph, this repeats the same operators on the same memory, without Python."""
    calls = [call for call in Operators.of(step) if not call[0].is_view]

    def replay():
        for operator, args, kwargs, result in calls:
            again = tree_leaves(operator(*args, **kwargs))
            for old, new in zip(tree_leaves(result), again, strict=True):
                old.copy_(new)

    return replay


@pytest.mark.any_device
@pytest.mark.parametrize("architecture", sorted(FAST_CAUSAL & tiny.ARCHITECTURES.keys()))
def test_samples_equal_the_usual_ones_on_rows_longer_than_any_window(
    tmp_path, device, architecture
):
    policy = static(tiny.save(tmp_path, architecture), **SIX_SLOTS)
    hot, direction = replace(WARM, temperature=3), torch.linspace(-1, 1, 32, device=device)
    drawn = assert_as_usual(policy, hot, lambda hidden: hidden @ direction, PROMPTS[:4])
    assert {one.stopped for one in drawn} == {True, False}
    assert all(len(one.values) == len(one.ids) for one in drawn)


@pytest.mark.any_device
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0, "samples": 1},
        {"top_k": 5, "top_p": 0.8},
        {"top_p": 0.6, "repetition_penalty": 1.7},
        {"stop": ["good", "a f", "no ."]},
        {"max_tokens": 1},
    ],
)
def test_every_option_draws_as_usual(llama, options):
    assert_as_usual(static(llama, **SIX_SLOTS), replace(WARM, **options), prompts=PROMPTS[:4])


@pytest.mark.parametrize("share", [1, 0.7], ids=["all", "some"])
def test_adapted_experts_are_folded_once_where_their_copies_fit(tmp_path, monkeypatch, spy, share):
    policy = static(tiny.save(tmp_path, "qwen3_moe"))
    weights = {name: weight.clone() for name, weight in policy.model.named_parameters()}
    experts = sum(m.get_param().nbytes for m in policy.model.modules() if type(m) is ParamWrapper)
    lacking = int((1 - share) * experts)
    monkeypatch.setattr(decoding, "fixed_bytes", lambda *given: fixed_bytes(*given) - lacking)
    folds, short = spy(ParamWrapper, "get_delta_factors"), replace(WARM, max_tokens=5)
    samples(policy, short)
    assert len(folds) == (4 if share == 1 else 3 + 5)  # The fourth stack, in each of 5 passes.
    assert_as_usual(policy, short)
    tiny.assert_close(dict(policy.model.named_parameters()), weights, 0)


@pytest.mark.parametrize(
    "train", [None, {"lora_rank": 0}, {**LORA, "add_tokens": ["<new>"], "lora_targets": ["v_proj"]}]
)
def test_any_trained_weights_are_read_anew_and_the_model_is_left_as_it_was(llama, train):
    policy = static(llama, train)
    attributes = [dict(vars(module)) for module in policy.model.modules()]
    policy.decoder.static.capture = CheckedCapture(record)
    for seed in range(2):
        tiny.nudge(policy.model, seed)
        assert_as_usual(policy, replace(WARM, samples=1))
    assert [vars(module) for module in policy.model.modules()] == attributes


@pytest.mark.any_device
@pytest.mark.parametrize("engine", ["auto", "static"])
def test_a_prompt_with_more_samples_than_slots_is_answered_in_parts(llama, spy, engine):
    policy, params = tiny.policy(llama, engine=engine), replace(WARM, max_tokens=5, samples=17)
    expected = samples(tiny.policy(llama, engine="plain"), params)
    policy.decoder.budget._halvings, steps = 6, spy(DecodeStep, "__call__")
    assert [one.ids for one in samples(policy, params)] == [one.ids for one in expected]
    assert 1 < max(len(call.args[0].state.going) for call in steps) < 17


@pytest.mark.any_device
def test_four_bit_weights_draw_as_usual(llama):
    assert_as_usual(static(llama, quantize="nf4"), replace(WARM, max_tokens=5))


@pytest.mark.any_device
@pytest.mark.parametrize("architecture", ["llava", "gemma3"])
def test_prompts_with_images_draw_as_usual(tmp_path, spy, architecture):
    policy, turn = (
        static(tiny.save_vlm(tmp_path, architecture)),
        [{"role": "user", "content": "the"}],
    )
    shown = [[tiny.picture(tmp_path / "red.png", "red")], []]
    prompts = [policy.codec.prompt_ids(Example(turn, [], images=images)) for images in shown]
    steps = spy(DecodeStep, "__call__")
    assert_as_usual(policy, replace(WARM, max_tokens=5, repetition_penalty=1.5), prompts=prompts)
    assert bool(steps) == (architecture == "llava")  # Gemma's images cannot be packed.


@pytest.mark.any_device
def test_a_finished_row_stays_within_the_models_positions(tmp_path):
    policy = static(tiny.save(tmp_path, "gpt2", n_positions=16))
    policy.codec.stop_ids = frozenset(range(20))
    assert_as_usual(policy, replace(WARM, samples=1))


def test_waiting_prompts_take_free_slots_and_each_runs_once(llama, spy):
    policy = static(llama, **SIX_SLOTS)
    policy.codec.stop_ids = frozenset({0, 5})
    passes = spy(CausalEngine, "run")
    samples(policy)
    is_step = [isinstance(call.args[3], attention.StepAttention) for call in passes]
    tokens = [len(call.result.last_hidden_state[0]) for call in passes]
    assert {n for n, step in zip(tokens, is_step, strict=True) if step} == {6}
    prefills = [n for n, step in zip(tokens, is_step, strict=True) if not step]
    assert len(prefills) > 2
    assert sum(prefills) == sum(map(len, PROMPTS))


def test_shapes_change_only_at_looks_and_graphs_draw_alike(llama, caplog):
    policy, rows = static(llama), []
    params = replace(WARM, max_tokens=60, samples=2, temperature=9, stop=["a f"])

    def capture(step, device):
        rows.append(len(step.state.going))
        return record(step, device)

    policy.decoder.static.capture = CheckedCapture(capture)
    with caplog.at_level(logging.INFO):
        assert_as_usual(policy, params, prompts=PROMPTS * 4)
    assert "CUDA graph" not in caplog.text
    assert rows[0] == 48 and len(rows) > 1
    assert all(fewer <= more / 2 for more, fewer in pairwise(rows))


def test_every_step_runs_the_same_operators_on_the_same_shapes(tmp_path):
    policy, traces = static(tiny.save(tmp_path, "gpt2"), **SIX_SLOTS), []

    def trace(step):
        calls = Operators.of(step)
        traces.append([(c[0], [getattr(t, "shape", t) for t in tree_leaves(c[1:])]) for c in calls])

    with_each_step(policy, lambda step: lambda: trace(step))
    policy.sample(PROMPTS[:3], KEYS[:3], replace(WARM, top_p=0.9, repetition_penalty=1.2))
    assert len(traces) > 32
    assert all(one == traces[1] for one in traces[2:])  # The first also joins the weights.
    operators = {operator for operator, _ in traces[1]}
    assert not any(torch.Tag.data_dependent_output in one.tags for one in operators)
    assert torch.ops.aten.lift_fresh.default not in operators  # a copy from the host


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_values_are_read_at_most_once_in_four_steps(tmp_path, architecture, spy):
    policy, steps = static(tiny.save(tmp_path, architecture)), spy(DecodeStep, "__call__")
    params = replace(WARM, max_tokens=32, top_p=0.95, stop=["no no no"])
    with Reads() as reads:
        samples(policy, params, lambda hidden: hidden[:, 0])
    assert 0 < reads.counts.total() <= 0.25 * len(steps)


def second_step(policy, params=WARM):
    """Its operators. The first step also joins the weights."""

    def stop(step):
        step()
        raise InterruptedError(Operators.of(step))

    with_each_step(policy, stop)
    with pytest.raises(InterruptedError) as stopped:
        samples(policy, params)
    return stopped.value.args[0]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_layer_takes_at_most_fifty_operators(tmp_path, dtype):
    def launches(layers):
        folder = tiny.save(tmp_path / str(layers), "llama", num_hidden_layers=layers)
        operators = [call[0] for call in second_step(static(folder, dtype=dtype))]
        return sum(not one.is_view and "_unsafe_view" not in str(one) for one in operators)

    assert 20 < launches(2) - launches(1) <= 50


@pytest.mark.parametrize("architecture", ["llama", "gpt_oss", "gemma4_text", "ministral3"])
def test_a_step_touches_no_tensor_of_the_host(tmp_path, architecture):
    train = {**LORA, "lora_targets": ["q_proj"]}  # PEFT cannot adapt experts on the meta device.
    policy = static(tiny.save(tmp_path, architecture), train, dtype="bfloat16")
    policy.model.to("meta")
    calls = second_step(policy, replace(WARM, top_p=0.9, repetition_penalty=1.2))
    tensors = [one for one in tree_leaves([call[1:] for call in calls]) if torch.is_tensor(one)]
    assert {tensor.device.type for tensor in tensors} == {"meta"}


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older tracers miss the switch of attention")
def test_the_step_compiles_once_as_one_graph(tmp_path):
    policy, graphs = static(tiny.save(tmp_path, "qwen2"), **SIX_SLOTS), []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    def compiled(step, _):
        step()
        return torch.compile(step, fullgraph=True, backend=backend)

    policy.decoder.static.capture = CheckedCapture(compiled)
    assert_as_usual(policy, replace(WARM, top_p=0.9, repetition_penalty=1.2), lambda h: h[:, 0])
    assert len(graphs) == 1
    assert not policy.decoder.static.capture.has_failed


def idle(step, _):
    return lambda: None


def failing(step, _):
    step()
    raise RuntimeError("not permitted while capturing\nand much advice")


@pytest.mark.parametrize(
    ("capture", "reason"), [(idle, "it gives other numbers"), (failing, "while capturing")]
)
def test_a_faulty_graph_is_left_out_with_one_notice(llama, caplog, capture, reason):
    policy = static(llama)
    policy.decoder.static.capture = CheckedCapture(capture)
    with caplog.at_level(logging.INFO):
        samples(policy, prompts=PROMPTS[:1])
        assert_as_usual(policy, prompts=PROMPTS[:1])
    [notice] = [message for message in caplog.messages if "CUDA graph" in message]
    assert notice.endswith(reason)


def flash(query, key, value, query_starts, key_starts, _, __, layer, used_keys):
    """What torch documents of its kernel, for sequences of one query."""
    assert query_starts.tolist() == list(range(len(query) + 1))
    outputs, totals = [], []
    for one, start, used in zip(query, key_starts.tolist(), used_keys.tolist(), strict=False):
        first = max(0, used - (layer.window or used))
        seen = slice(start + first, start + used)
        scores = one @ key[seen, 0].T * layer.scale
        outputs.append(scores.softmax(-1) @ value[seen, 0])
        totals.append(scores.logsumexp(-1))
    return torch.stack(outputs), torch.stack(totals).T


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("factors", [(1, 1), (0, 1), (1, 0)], ids=["right", "output", "total"])
def test_the_flash_kernel_is_used_only_if_it_agrees(tmp_path, monkeypatch, spy, factors, count):
    def kernel(*given):
        return [part * factor for part, factor in zip(flash(*given), factors, strict=True)]

    policy, params = (
        static(tiny.save(tmp_path, "qwen2")),
        replace(WARM, max_tokens=8, samples=count),
    )
    expected = samples(policy, params)
    monkeypatch.setattr(attention, "has_kernel", lambda *_: True)
    monkeypatch.setattr(attention, "_kernel_agrees", cache(attention._kernel_agrees.__wrapped__))
    monkeypatch.setattr(attention, "flash_attention", kernel)
    calls = spy(attention, "flash_attention")
    found = samples(policy, params)
    tiny.assert_close([one.logprobs for one in found], [one.logprobs for one in expected])
    assert len(calls) == 2 + all(factors) * 2 * 7  # Two layers, of which one has a window.


@pytest.mark.parametrize("vocabulary", [5, 256, 1000])
def test_a_draw_in_blocks_is_the_draw_by_one_sum(vocabulary):
    generator = torch.Generator().manual_seed(0)
    weights = torch.randint(3, (200, vocabulary), generator=generator).float()
    weights[:, 2], weights[:, 256:512], weights[:, -1] = 1, 0, 0
    uniforms = torch.rand(200, 1, generator=generator)
    uniforms[:2, 0] = torch.tensor([0, 1 - 2**-24])
    tokens = draw_in_blocks(uniforms, weights)
    ends = weights.cumsum(-1)
    assert tokens.tolist() == first_above(ends, uniforms * ends[:, -1:])[:, 0].tolist()
    assert weights[range(200), tokens].all()


def test_what_it_cannot_serve_is_decoded_as_usual(llama, t5, caplog):
    beams = SamplingParams(6, beams=2)
    assert samples(tiny.policy(llama, engine="static"), beams) == samples(tiny.policy(llama), beams)
    with caplog.at_level(logging.INFO):
        asked, short = tiny.policy(t5, engine="static"), replace(WARM, max_tokens=4)
    assert samples(asked, short) == samples(tiny.policy(t5), short)
    assert "--engine static is ignored" in caplog.text


def test_it_is_chosen_on_cuda_or_when_asked_but_never_for_shards(llama):
    usual, asked = tiny.policy(llama), tiny.policy(llama, engine="static")
    assert asked.decoder.static
    assert not usual.decoder.static
    assert fingerprint(asked) == fingerprint(usual)
    cuda, auto = replace(usual.hardware, device=torch.device("cuda")), ModelSettings(model=llama)
    assert build._static_mode(usual.engine, cuda, auto)
    assert not build._static_mode(usual.engine, replace(cuda, sharded=True), auto)


@pytest.mark.parametrize("engine", ["auto", "static", "plain"])
def test_a_gpus_batches_follow_its_free_memory_and_not_the_micro_batch(llama, monkeypatch, engine):
    def first_batch(megabytes, micro_batch_tokens):
        monkeypatch.setattr(decoding, "free_bytes", lambda _: megabytes * 2**20)
        policy.hardware.micro_batch_tokens = micro_batch_tokens
        return len(policy.decoder.batches([[3] * 20] * 3000, replace(WARM, max_tokens=80))[0])

    policy = tiny.policy(llama, engine=engine)
    assert first_batch(32, 1) == first_batch(32, 16) > 256 // 3
    assert first_batch(32, 1) == pytest.approx(2 * first_batch(16, 1), rel=0.03)
    assert first_batch(0, 1) in (1, 2)


def test_running_out_of_memory_halves_the_slots_and_not_the_micro_batch(llama, monkeypatch):
    policy, step = static(llama, **SIX_SLOTS), DecodeStep.__call__

    def limited(self, *active):
        if len(self.state.going) > 3:
            raise torch.OutOfMemoryError
        step(self, *active)

    monkeypatch.setattr(DecodeStep, "__call__", limited)
    assert_as_usual(policy, replace(WARM, max_tokens=6))
    assert policy.hardware.micro_batch_tokens == 10
