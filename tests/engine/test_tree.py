"""Generated prefix trees in micro-batches of any size, against transformers row by row."""

from dataclasses import replace
from random import Random

import pytest
import tiny
import torch

from upweight.data.records import Completion, Example, Group
from upweight.engine.batching import distinct_tokens, tree_batches
from upweight.engine.causal import CausalEngine
from upweight.engine.choice import FAST_CAUSAL
from upweight.engine.decode.cache import PagedCache
from upweight.engine.kernels import attention, looped
from upweight.engine.sampler import SamplingParams
from upweight.engine.tree import as_tokens, ids_of, shared_openings
from upweight.engine.trunks import Trunks
from upweight.models.layers.adapters import trainable
from upweight.models.reference import Reference
from upweight.training.evaluator import exact_kl

LORA, FULL = {"lora_rank": 4}, {"lora_rank": 0}


def grown(seed, count=9):
    """Each sequence repeats some of an earlier one: nested openings, duplicates, and prefixes."""
    draws = Random(seed)
    rows = [draws.choices(range(20), k=14)]
    while len(rows) < count:
        earlier = draws.choice(rows)
        start = earlier[: draws.choice([2, 7, 7, 11, len(earlier)])]
        rows.append(start + draws.choices(range(20), k=draws.choice([0, 1, 6])))
    cuts = (draws.randrange(1, len(row)) for row in rows)
    return [Group(row[:cut], [row[cut:]]) for row, cut in zip(rows, cuts, strict=True)]


def with_budget(policy, tokens):
    policy.hardware = replace(policy.hardware, micro_batch_tokens=tokens)
    policy.decoder._hardware = policy.decoder.budget._hardware = policy.hardware
    return policy


def accumulated(policy, groups):
    """As an update does it: a backward pass for each micro-batch. The loss is `tiny.gradients`'."""
    lengths = [len(group.completions[0]) for group in groups]
    factors = torch.linspace(-1, 2, sum(lengths), device=policy.hardware.device).split(lengths)
    batches, rows = policy.micro_batches(groups), {}
    policy.model.zero_grad()
    with Trunks(policy.hardware, [[groups[i] for i in it] for it in batches], True) as trunks:
        for batch in batches:
            scores = policy.score([groups[index] for index in batch]).logprobs
            rows |= {i: row[: lengths[i]] for i, row in zip(batch, scores, strict=True)}
            sum(rows[i] @ factors[i] / sum(lengths) for i in batch).backward()
            trunks.advance()
        assert not trunks.awaits_backward
    weights = trainable(policy.model).items()
    gradients = {name: torch.zeros_like(w) if w.grad is None else w.grad for name, w in weights}
    return [rows[index] for index in range(len(groups))], gradients


def assert_parity(policy, seeds=(0,), budgets=(1, 12)):
    tiny.nudge(policy.model)
    policy.model.config.use_cache = False  # A checkpointed layer would fill it twice.
    for seed in seeds:
        groups = grown(seed)
        alone = tiny.logprobs(policy.model, groups)
        expected = alone, tiny.gradients(policy.model, alone)
        for budget in budgets:
            tiny.assert_close(accumulated(with_budget(policy, budget), groups), expected)
            with torch.no_grad():
                tiny.assert_close(policy.logprobs(groups), alone)


@pytest.mark.any_device
@pytest.mark.parametrize("architecture", sorted(FAST_CAUSAL))
def test_every_packed_family(tmp_path, architecture):
    assert_parity(tiny.policy(tiny.save(tmp_path, architecture), LORA), budgets=[12])


@pytest.mark.any_device
@pytest.mark.parametrize(
    "train", [FULL, LORA | {"activation_checkpointing": True}, {"lora_targets": ["down_proj"]}]
)
def test_many_trees_in_any_micro_batches(tmp_path, train):
    assert_parity(tiny.policy(tiny.save(tmp_path, "qwen2"), train), range(5), (1, 12, 40, 999))


@pytest.mark.parametrize("checkpointing", [False, True])
def test_long_rows(tmp_path, monkeypatch, kernels, spy, checkpointing):
    kernels(matmul_attention_keys=3)
    monkeypatch.setattr(looped, "_QUERY_BLOCK", 4)
    recomputed, by_flash = spy(attention, "checkpoint"), spy(looped, "_by_flash")
    split = spy(looped.SplitFlash, "apply")
    train = LORA | {"activation_checkpointing": checkpointing}
    assert_parity(tiny.policy(tiny.save(tmp_path, "qwen2"), train), budgets=(12, 999))
    assert recomputed
    assert by_flash
    assert split


def test_a_reference_has_trunks_of_its_own(llama):
    policy = tiny.policy(llama, LORA)
    start = {name: weight.detach().clone() for name, weight in trainable(policy.model).items()}
    tiny.nudge(policy.model, size=0.2)
    reference, groups = Reference(policy, lambda _: start), grown(0)
    alone = [exact_kl(policy, reference.active, [group])[0] for group in groups]
    assert min(alone) > 1e-3
    tiny.assert_close(exact_kl(with_budget(policy, 8), reference.active, groups), alone)


@pytest.mark.any_device
@pytest.mark.parametrize("engine", ["auto", "static"])
@pytest.mark.parametrize("architecture", ["gpt2", "gemma2"])
def test_samples_equal_the_plain_engines(tmp_path, architecture, engine):
    folder, params = tiny.save(tmp_path, architecture), SamplingParams(4, 1.0, samples=2)
    prompts = [[*group.prompt, *group.completions[0]] for group in grown(1, count=20)]
    keys = [[number] for number in range(len(prompts))]
    expected = tiny.policy(folder, engine="plain").sample(prompts, keys, params)
    for budget in (4, 999):
        found = with_budget(tiny.policy(folder, engine=engine), budget).sample(
            prompts, keys, params
        )
        assert [[one.ids for one in own] for own in found] == [
            [one.ids for one in own] for own in expected
        ]


@pytest.mark.any_device
@pytest.mark.parametrize("engine", ["auto", "static"])
@pytest.mark.parametrize("samples", [1, 3])
@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt_oss"])
def test_prompts_that_open_alike_read_one_page(tmp_path, spy, architecture, samples, engine):
    folder, params = tiny.save(tmp_path, architecture), SamplingParams(9, 2.0, samples=samples)
    opening = Random(0).choices(range(20), k=30)
    prompts = [opening + [n] * n for n in range(8)] + [[*opening[:9], 21, 3], [21, 4]]
    keys = [[number] for number in range(len(prompts))]
    expected = tiny.policy(folder, engine="plain").sample(prompts, keys, params)
    for budget in (9, 999):
        fills, policy = spy(PagedCache, "filling"), tiny.policy(folder, engine=engine)
        found = with_budget(policy, budget).sample(prompts, keys, params)
        tiny.assert_close(
            *([one.logprobs for own in it for one in own] for it in (found, expected))
        )
    shared, *others = fills[0].args[0].pages[0]
    assert shared.shape[2:4] == (1, 30)
    assert sum(level.shape[3] for level in others) <= 7 + 16


def logs(draws, openings, opening=1000, rows=24):
    def words(most):
        return draws.choices(range(20), k=draws.randint(most // 2, most))

    starts = [words(opening) for _ in range(openings)]
    return [Group(draws.choice(starts) + words(200), [words(80)]) for _ in range(rows)]


def transcript(draws):
    """Each turn is a row, whose prompt is all that came before."""
    said = draws.choices(range(20), k=3000)
    return [Group(said[:end], [said[end : end + 100]]) for end in range(200, 3000, 200)]


@pytest.mark.parametrize(
    "groups",
    [logs(Random(0), 1), logs(Random(1), 3), logs(Random(2), 6, 100), transcript(Random(3))],
)
def test_a_pass_computes_little_more_than_its_distinct_tokens(llama, spy, groups):
    policy, passes = tiny.policy(llama, LORA), spy(CausalEngine, "_forward")
    distinct = distinct_tokens(groups)
    accumulated(policy, groups)
    assert len(passes) >= 3
    assert distinct <= sum(call.args[1].size for call in passes) <= 1.1 * distinct
    passes.clear()
    prompts = [group.prompt for group in groups]
    policy.sample(prompts, [[0]] * len(prompts), SamplingParams(1))
    distinct = distinct_tokens([Group(prompt, ()) for prompt in prompts])
    assert distinct <= sum(call.args[1].size for call in passes) <= 1.1 * distinct


def test_trunks_stay_bounded_where_batches_interleave_many_openings():
    batches = [[as_tokens([n] * 50 + [turn]) for n in range(20)] for turn in (98, 99)]
    assert len(shared_openings(batches, shortest=8, spare=100)) == 4


def test_a_fork_below_an_opening_does_not_repeat_it():
    a, b = [1] * 20, [2] * 20
    batch = [[*a, *b], [*a, 3, 3], [*a, 4, 4]]
    batches = [[as_tokens([*ids, last]) for ids in batch] for last in (8, 9)]
    assert [ids_of(one.tokens).tolist() for one in shared_openings(batches, 8, 999)] == [a + b]


def test_a_batch_is_bounded_by_what_it_scores_and_reads_too():
    same, short = [Group([1], [[2] * 50])] * 8, [Group([1] * 640 + [n], [[2]]) for n in range(9)]
    assert list(map(len, tree_batches(same, 100, borrows=True))) == [2] * 4
    assert list(map(len, tree_batches(short, 80, borrows=True))) == [1, 4, 4]
    assert list(map(len, tree_batches(short, 690, borrows=False))) == [3, 3, 3]


@pytest.mark.any_device
@pytest.mark.parametrize("long_keys", [1024, 8])
def test_many_rows_after_one_opening_lose_no_gradient_in_half_precision(llama, kernels, long_keys):
    kernels(matmul_attention_keys=long_keys)
    draws = Random(0)
    groups = [Group([5] * 20 + draws.choices(range(20), k=3), [[4, 0]]) for _ in range(400)]
    found = []
    for dtype in ("float32", "bfloat16"):
        policy = with_budget(tiny.policy(llama, LORA, dtype=dtype), 9999)
        tiny.nudge(policy.model)
        torch.cat(policy.logprobs(groups)).sum().backward()
        found.append(torch.cat([w.grad.flatten() for w in trainable(policy.model).values()]))
    assert (found[1] - found[0]).norm() < 0.03 * found[0].norm()


@pytest.mark.parametrize("architecture", ["llava", "gemma3"])
def test_prompts_with_images_in_any_micro_batches(tmp_path, architecture):
    folder = tiny.save_vlm(tmp_path / "model", architecture)
    fast, plain = (tiny.policy(folder, LORA, engine=engine) for engine in ("auto", "plain"))
    red, blue = (tiny.picture(tmp_path / f"{name}.png", name) for name in ("red", "blue"))
    asked = [("good film", [red]), ("a dull plot", []), ("good", [red]), ("good film", [blue])]
    examples = [Example(text, [Completion("very long")], images=own) for text, own in asked]
    groups = [one.group for one in fast.codec.encode(examples)]
    plain.codec.meet(examples)
    for policy in (fast, plain):
        tiny.nudge(policy.model)
    expected = accumulated(plain, groups)
    for budget in (1, 999):
        tiny.assert_close(accumulated(with_budget(fast, budget), groups), expected)


def test_the_router_loss_counts_a_trunks_tokens(tmp_path):
    policy, groups = tiny.policy(tiny.save(tmp_path, "mixtral"), LORA), grown(0)
    policy.engine._router_loss = True
    alone = [policy.score([group]).router_loss for group in groups]
    with Trunks(with_budget(policy, 1).hardware, [[group] for group in groups]) as trunks:
        for group, expected in zip(groups, alone, strict=True):
            tiny.assert_close(policy.score([group]).router_loss, expected)
            trunks.advance()


def test_no_subnormal_gradient_enters_the_layers(llama):
    policy, found = tiny.policy(llama, LORA), []
    policy.model.get_decoder().norm.register_full_backward_hook(lambda *call: found.extend(call[2]))
    logprobs = policy.score([Group([3], [[4, 5]]), Group([6], [[7, 8]])]).logprobs
    (logprobs[0] * 1e-12 + logprobs[1] * 1e-38).sum().backward()
    assert found[0][0].any(-1).tolist() == [True, True, False, False]


def test_openings_by_hand():
    a, b, c = [1] * 4, [2] * 4, [3] * 4
    batches = [[[*a, *b, 7], [*a, 5, 5]], [[*a, *b, 8], [*c, 1], [*c, 2]], [[*a, 5, 6]]]
    found = shared_openings([list(map(as_tokens, batch)) for batch in batches], shortest=3, spare=0)
    listed = [(ids_of(tokens).tolist(), first, last) for tokens, first, last in found]
    assert listed == [(a, 0, 2), (a + b, 0, 1)]
