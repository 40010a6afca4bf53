"""Truncation, compact storage and packing, on inputs drawn with a fixed seed."""

import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from upweight.data.records import Completion, Example, Group
from upweight.data.tokenizing.codec import TextCodec, tokenize
from upweight.data.tokenizing.compact import GroupStore
from upweight.engine.packing import PackedRow
from upweight.engine.tree import inputs_of
from upweight.settings.prompts import PromptSettings

seeded = settings(max_examples=60, derandomize=True, database=None, deadline=None)
texts = st.lists(st.sampled_from(["good", "fun", "?", "漢", "\n", ""]), max_size=9).map(" ".join)
examples = st.builds(Example, texts, st.lists(st.builds(Completion, texts), max_size=3))


def groups_of(ids):
    text = st.lists(ids, min_size=1, max_size=6)
    return st.lists(
        st.builds(Group, text, st.lists(text, max_size=3), st.none(), st.none()),
        min_size=1,
        max_size=4,
    )


def test_truncation_keeps_the_prompts_end_and_the_answers_beginning_and_counts_every_cut():
    tokenizer = tiny.tokenizer()

    @seeded
    @given(st.lists(examples, max_size=4), st.integers(1, 9), st.integers(1, 9), st.booleans())
    def check(examples, prompt_limit, answer_limit, encoder_decoder):
        limits = PromptSettings(max_prompt_tokens=prompt_limit, max_completion_tokens=answer_limit)
        codec = TextCodec(tokenizer, limits, encoder_decoder=encoder_decoder)
        cut, whole = tokenize(codec, examples), codec.uncut(examples)
        for example, kept, full in zip(examples, cut.groups, whole, strict=True):
            assert 0 < len(kept.prompt) == min(len(full.prompt), prompt_limit)
            assert kept.prompt[1:] == full.prompt[len(full.prompt) - len(kept.prompt) + 1 :]
            assert kept.prompt[0] in (full.prompt[-len(kept.prompt)], tokenizer.bos_token_id)
            assert kept.prompt == codec.prompt_ids(example)  # as generation reads it
            for answer, uncut in zip(kept.completions, full.completions, strict=True):
                assert answer == uncut[:answer_limit]
                assert (answer[-1] in codec.stop_ids) == (answer == uncut)
        assert cut.cut_prompts == sum(len(group.prompt) > prompt_limit for group in whole)
        answers = [answer for group in whole for answer in group.completions]
        assert cut.cut_completions == sum(len(answer) > answer_limit for answer in answers)

    check()


@seeded
@given(groups_of(st.integers(0, 200_000) | st.integers(-(2**63), -1)))
def test_stored_groups_come_back_as_they_were(groups):
    store = GroupStore()
    for group in groups:
        store.add(group)
    assert store.groups == groups
    assert (store.groups[-1], store.groups[1:]) == (groups[-1], groups[1:])


@seeded
@given(st.lists(st.lists(st.booleans(), min_size=1, max_size=9), min_size=1, max_size=3))
def test_stored_masks_and_restarts_come_back_too(masks):
    completions = [list(range(len(mask))) for mask in masks]
    groups = [Group([1], completions, masks, restarts) for restarts in (None, completions)]
    store = GroupStore()
    for group in [Group([1], [[2]]), *groups]:
        store.add(group)
    assert store.groups == [Group([1], [[2]]), *groups]


@seeded
@given(groups_of(st.integers(0, 99)))
def test_a_packed_row_holds_each_sequence_and_each_distinct_prefix_once(groups):
    row = PackedRow(inputs_of(groups), torch.device("cpu"))
    read = [(*prompt, *answer[:-1]) for prompt, answers, *_ in groups for answer in answers or [()]]
    for ids, places in zip(read, row.places, strict=True):
        assert row.ids[0, places].tolist() == list(ids)
        assert row.positions[0, places].tolist() == list(range(len(ids)))
    assert row.ids.shape == (1, len({ids[:n] for ids in read for n in range(1, len(ids) + 1)}))
