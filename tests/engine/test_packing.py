from dataclasses import replace

import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from upweight.data.records import Group
from upweight.engine.batching import micro_batches, share_prompts
from upweight.engine.packing import PackedRow
from upweight.engine.tree import inputs_of

# Few distinct prompts, so that they repeat. 0 is both the pad id and EOS.
PROMPTS = st.sampled_from([[0], [3, 0], [0, 3], [4, 5, 6, 7, 8, 9, 0]])
ANSWERS = st.lists(st.lists(st.integers(0, 9), min_size=1, max_size=7), min_size=1, max_size=3)
GROUPS = st.lists(st.builds(Group, PROMPTS, ANSWERS, st.none(), st.none()), min_size=1, max_size=5)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=8)


def test_a_packed_row_by_hand():
    groups = [Group([9], [[10, 11]]), Group([1, 2], [[3, 4, 5], [6], [3, 7, 8]])]
    row = PackedRow(inputs_of(groups), torch.device("cpu"))
    assert row.ids.tolist() == [[1, 2, 3, 4, 7, 9, 10]]
    assert row.positions.tolist() == [[0, 1, 2, 3, 3, 0, 1]]
    assert [own.tolist() for own in row.places] == [[5, 6], [0, 1, 2, 3], [0, 1], [0, 1, 2, 4]]


def test_only_neighbours_share_a_prompt():
    groups = [Group([1], [[2]]), Group((1,), [[3]]), Group([4], [[5]]), Group([1], [[6]])]
    expected = [Group((1,), [[2], [3]]), Group((4,), [[5]]), Group((1,), [[6]])]
    assert share_prompts(groups) == expected


def tokens(groups):
    return sum(len(prompt) + sum(map(len, answers)) for prompt, answers, *_ in groups)


@settings(seeded, max_examples=60)
@given(GROUPS, st.integers(1, 60))
def test_micro_batches_hold_each_group_once_within_the_budget(groups, budget):
    batches = micro_batches(groups, tokens, budget)
    assert sorted(index for batch in batches for index in batch) == list(range(len(groups)))
    for batch in batches:
        assert len(batch) == 1 or tokens(share_prompts([groups[i] for i in batch])) <= budget
    for prompt, *_ in groups:
        siblings = {index for index, group in enumerate(groups) if group.prompt == prompt}
        if tokens(share_prompts([groups[i] for i in siblings])) <= budget:
            assert any(siblings <= set(batch) for batch in batches)


@pytest.mark.parametrize("architecture", ["gpt2", "qwen2", "bart"])
def test_no_packing_or_split_changes_logprobs_or_gradients(tmp_path, architecture):
    policy = tiny.policy(tiny.save(tmp_path, architecture), {"lora_rank": 0})

    @seeded
    @given(GROUPS, st.integers(1, 60))
    def check(groups, budget):
        policy.hardware = replace(policy.hardware, micro_batch_tokens=budget)
        packed, alone = policy.logprobs(groups), tiny.logprobs(policy.model, groups)
        tiny.assert_close(packed, alone)
        tiny.assert_close(*(tiny.gradients(policy.model, rows) for rows in (packed, alone)))

    check()


@pytest.mark.parametrize(("architecture", "shape"), [("gpt2", (1, 6 + 2 + 4)), ("t5", (1, 6))])
def test_a_prompt_is_computed_once_for_all_its_answers(tmp_path, architecture, shape):
    policy = tiny.policy(tiny.save(tmp_path, architecture))
    trunk = policy.model.get_encoder() if architecture == "t5" else policy.model.base_model
    shapes = []
    trunk.register_forward_hook(lambda _, __, output: shapes.append(output[0].shape[:2]))
    [(prompt, answers, *_)] = tiny.groups((6, 3, 5, 1))
    policy.logprobs([(prompt, [answer]) for answer in answers])
    assert shapes == [shape]
