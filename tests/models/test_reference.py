import json
import struct

import pytest
import tiny
import torch

from upweight.data.records import Example, Group
from upweight.engine.sampler import SamplingParams
from upweight.errors import UserError
from upweight.models.build import build_auxiliary
from upweight.models.fingerprint import fingerprint
from upweight.models.layers.adapters import trainable
from upweight.models.reference import Reference
from upweight.models.storage.saving import save_model
from upweight.runtime.cache import Cache
from upweight.sampling.answers import generate_answers
from upweight.sampling.generator import LocalGenerator
from upweight.settings.model import ModelSettings

GROUPS = tiny.groups((6, 5, 1), (2, 3))
LORA = {"lora_rank": 2}


def snapshot(policy):
    return {name: weight.detach().clone() for name, weight in trainable(policy.model).items()}


def trained_adapter(folder):
    policy = tiny.policy(tiny.save(folder / "base", "llama"), {**LORA, "lora_dropout": 0.5})
    tiny.nudge(policy.model)
    save_model(policy.model, policy.tokenizer, folder / "adapter")
    return folder / "adapter"


def beside(policy, folder):
    return build_auxiliary(policy, ModelSettings(model=folder, dtype="float32", device="cpu"))


@pytest.mark.parametrize("train", [{}, {"lora_rank": 0}], ids=["continued", "full"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_reference_is_the_starting_policy_with_its_adapter(tmp_path, train, dtype):
    policy = tiny.policy(trained_adapter(tmp_path), train, dtype=dtype)
    steps = {0: snapshot(policy)}
    reference, start = Reference(policy, steps.get), policy.logprobs(GROUPS)

    def kl():
        with reference.active() as frozen:
            states = frozen.states(GROUPS)
        return policy.score(GROUPS, reference=states).kl

    assert kl().abs().max() < 1e-6
    tiny.nudge(policy.model, seed=1)
    steps[5], moved = snapshot(policy), tiny.log_softmaxes(policy.model, GROUPS)
    with reference.active() as frozen:
        tiny.assert_close(frozen.logprobs(GROUPS), start, 1e-6)
        assert not frozen.logprobs(GROUPS)[0].requires_grad
        began = tiny.log_softmaxes(frozen.model, GROUPS)
    # The reference's states outlive the swap, and must keep the head that they had.
    expected = sum((p.exp() * (p - q)).sum() for p, q in zip(moved, began, strict=True))
    assert expected > 0.1
    tiny.assert_close(kl().sum(), expected, 1e-4 if dtype == "float32" else 0.1)
    reference.move_to(5)
    assert kl().abs().max() < 1e-6


def test_an_error_leaves_the_policys_weights_in_place(tmp_path):
    policy = tiny.policy(tiny.save(tmp_path), LORA)
    reference = Reference(policy, {0: snapshot(policy)}.get)
    tiny.nudge(policy.model)
    trained = snapshot(policy)
    with pytest.raises(UserError), reference.active() as frozen:
        frozen.logprobs([([], [[3]])])
    tiny.assert_close(snapshot(policy), trained, 0)


def test_a_separate_reference_loads_once_and_learns_the_added_tokens(tmp_path):
    policy = tiny.policy(tiny.save(tmp_path / "policy"), {**LORA, "add_tokens": ["<b>", "<a>"]})
    other, loads = tiny.save(tmp_path / "other", "llama"), []
    reference = Reference(policy, {}.get, lambda: loads.append(1) or beside(policy, other))
    assert not loads
    groups = [([3, 24], [[25, 4]])]
    [logprobs] = reference.cached_logprobs([Group(*g) for g in groups], Cache(None))
    with reference.active() as frozen:
        assert frozen.model.config.model_type == "llama"
        assert frozen.tokenizer.get_vocab() == policy.tokenizer.get_vocab()
        tiny.assert_close([logprobs], tiny.logprobs(frozen.model, groups))
    assert loads == [1]


@pytest.mark.parametrize("sizes", [(24, 32), (32, 24)])
def test_kl_between_models_whose_vocabularies_have_other_spare_rows(tmp_path, sizes):
    folders = [tiny.save(tmp_path / str(size), vocab_size=size) for size in sizes]
    policy = tiny.policy(folders[0])
    reference = beside(policy, folders[1])
    scores = policy.score(GROUPS, reference=reference.states(GROUPS))
    rows = (torch.cat(tiny.log_softmaxes(one.model, GROUPS)) for one in (policy, reference))
    p, q = (one[:, : len(tiny.VOCABULARY)].log_softmax(-1) for one in rows)
    tiny.assert_close(scores.kl[scores.mask], (p.exp() * (p - q)).sum(-1))


def test_a_reference_must_read_the_policys_tokens(tmp_path):
    policy = tiny.policy(tiny.save(tmp_path / "policy"))
    with pytest.raises(UserError, match="same kind"):
        beside(policy, tiny.save(tmp_path / "t5", "t5"))
    wider = tiny.tokenizer()
    wider.add_tokens(["<more>"])
    wider.save_pretrained(tiny.save(tmp_path / "wider"))
    with pytest.raises(UserError, match="same vocabulary"):
        beside(policy, tmp_path / "wider")


def test_logprobs_are_cached_as_bytes_and_read_back(tmp_path, spy):
    policy, cache = tiny.policy(trained_adapter(tmp_path), {}), Cache(tmp_path / "cache")
    reference, fetches = Reference(policy, {0: snapshot(policy)}.get), spy(Cache, "read")
    first = reference.cached_logprobs(GROUPS, cache)
    stored = cache.read(keys := fetches[0].args[1])
    assert [len(stored[key]) for key in keys] == [4 * len(row) for row in first]
    cache.write(dict.fromkeys(keys, struct.pack("<2f", -1.5, -2.0)))
    assert [row.tolist() for row in reference.cached_logprobs(GROUPS, cache)] == [[-1.5, -2.0]] * 3


def test_cached_logprobs_are_reused_until_what_they_depend_on_changes(tmp_path):
    adapter = trained_adapter(tmp_path)

    def computed(groups=GROUPS, nudged=False, **settings):
        """The number of answers that went through the model."""
        policy, counts = tiny.policy(adapter, {}, **settings), []
        if nudged:
            tiny.nudge(policy.model, size=1e-4)
        expected, score = policy.logprobs(groups), policy.score
        policy.score = lambda batch, *rest: counts.append(len(batch)) or score(batch, *rest)
        reference = Reference(policy, {0: snapshot(policy)}.get)
        tiny.assert_close(
            reference.cached_logprobs([Group(*g) for g in groups], Cache(tmp_path / "cache")),
            expected,
        )
        return sum(counts)

    assert computed() == 3
    assert computed() == 0
    prompt, [answer], *_ = GROUPS[1]
    assert computed([(prompt, [answer, answer[:-1]]), (prompt + answer[:1], [answer[1:]])]) == 2
    assert computed(nudged=True) == 3
    assert computed(dtype="bfloat16") == 3
    assert computed(quantize="nf4") == 3
    assert computed(quantize="nf4") == 0
    assert computed(quantize="nf4", double_quantize=False) == 3
    assert computed(quantize="fp4") == 3
    for file, change in [
        (adapter / "adapter_config.json", {"lora_alpha": 1}),
        (tmp_path / "base" / "config.json", {"rms_norm_eps": 0.1}),
    ]:
        file.write_text(json.dumps(json.loads(file.read_text()) | change))
        assert computed() == 3


def test_new_adapters_of_any_seed_or_rank_share_their_cache(tmp_path):
    folder = tiny.save(tmp_path)
    first, second = (tiny.policy(folder, {"lora_rank": rank}) for rank in (2, 4))
    assert fingerprint(first) == fingerprint(second)
    tiny.nudge(second.model)
    assert fingerprint(first) != fingerprint(second)


def test_generated_answers_are_keyed_on_place_and_cached(tmp_path):
    policy = tiny.policy(tiny.save(tmp_path / "model"), LORA)
    examples = [Example("the film"), Example("a plot was"), Example("the film")]
    decoding, cache = SamplingParams(6, temperature=1.5, samples=2), Cache(tmp_path)

    def answers(examples, seed, cache=None, first=0):
        generated = generate_answers(LocalGenerator(policy), examples, decoding, seed, cache, first)
        return [(one.answer.prompt, one.group.completions, one.stopped) for one in generated]

    drawn = answers(examples, 0)
    assert [prompt for prompt, *_ in drawn] == [e.prompt for e in examples for _ in range(2)]
    assert drawn[:2] != drawn[4:]
    assert answers(examples[1:], 0, first=1) == drawn[2:]
    assert answers(examples, 0, cache) == drawn != answers(examples, 1, cache)
    tiny.nudge(policy.model, size=0.5)
    retrained = answers(examples, 0, cache)
    assert retrained != drawn
    policy.sample = None
    assert answers(examples, 0, cache) == retrained
