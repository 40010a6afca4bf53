import peft
import pytest
import tiny
import torch
import transformers

from upweight.engine.plain import PlainEngine
from upweight.errors import UserError
from upweight.models.layers.adapters import lora_dropout, trainable
from upweight.models.storage.saving import save_model

GROUPS = tiny.groups((6, 5, 1), (2, 3))
LORA, FULL = {"lora_rank": 2}, {"lora_rank": 0}


def fit(policy, groups=GROUPS, steps=2, lr=0.01):
    optimizer = torch.optim.Adam(trainable(policy.model).values(), lr)
    for _ in range(steps):
        optimizer.zero_grad()
        (-torch.cat(policy.logprobs(groups)).mean()).backward()
        optimizer.step()


def weights(policy):
    return {name: weight.detach().clone() for name, weight in policy.model.named_parameters()}


@pytest.mark.parametrize(
    ("architecture", "train", "settings"),
    [
        ("gpt2", FULL, {}),
        ("qwen2", LORA, {"dtype": "bfloat16"}),
        ("qwen2", {**LORA, "lora_dropout": 0.5}, {}),
        ("t5", {**LORA, "lora_dropout": 0.5}, {"engine": "plain"}),
        ("bart", FULL, {}),
    ],
)
def test_checkpointing_keeps_less_and_changes_no_gradient(tmp_path, architecture, train, settings):
    folder = tiny.save(tmp_path, architecture)

    def outcome(checkpointing):
        options = {**train, "activation_checkpointing": checkpointing}
        policy, kept = tiny.policy(folder, options, **settings), []
        tiny.nudge(policy.model)
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t)
        with lora_dropout(policy.model), hooks:
            logprobs = policy.logprobs(GROUPS)
        gradients = tiny.gradients(policy.model, logprobs)
        assert not any(module.training for module in policy.model.modules())
        return gradients, len(kept)

    (checkpointed, fewer), (usual, more) = outcome(True), outcome(False)
    tiny.assert_close(checkpointed, usual, 1e-6)
    assert fewer < more / 2


@pytest.mark.parametrize("architecture", ["gpt2", "gpt_neo", "mamba", "bart"])
def test_checkpointing_trains_every_adapter_and_no_frozen_weight(tmp_path, architecture):
    folder = tiny.save(tmp_path, architecture)
    policy = tiny.policy(folder, {**LORA, "activation_checkpointing": True})
    before = weights(policy)
    fit(policy)
    changed = {name for name, now in weights(policy).items() if not now.equal(before[name])}
    assert changed == {name for name in before if "lora_" in name} != set()


@pytest.mark.parametrize("train", [LORA, FULL], ids=["lora", "full"])
def test_small_updates_accumulate_under_bf16(tmp_path, train):
    policy = tiny.policy(tiny.save(tmp_path), train, dtype="bfloat16")
    tiny.nudge(policy.model, size=0.2)
    before = weights(policy)
    fit(policy, steps=10, lr=1e-6)  # bf16 steps by 1e-3 near 0.2
    moved = [(now - before[name]).flatten() for name, now in trainable(policy.model).items()]
    assert torch.cat(moved).abs().median().item() == pytest.approx(1e-5, rel=0.1)


def test_dropout_is_off_unless_asked_for(tmp_path):
    folder = tiny.save(tmp_path, resid_pdrop=0.5, attn_pdrop=0.5, embd_pdrop=0.5)
    policy = tiny.policy(folder, {**LORA, "lora_dropout": 0.5})
    with lora_dropout(policy.model):  # B is zero, so only the model's own dropout could show.
        tiny.assert_close(policy.logprobs(GROUPS), tiny.policy(folder).logprobs(GROUPS))
    tiny.nudge(policy.model)
    steady = torch.cat(policy.logprobs(GROUPS))
    with lora_dropout(policy.model):
        assert not torch.cat(policy.logprobs(GROUPS)).allclose(steady, atol=1e-2)
    assert torch.cat(policy.logprobs(GROUPS)).equal(steady)


def peft_adapter(folder, **options):
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny.save(folder / "base", "llama"))
    config = peft.LoraConfig(r=2, lora_alpha=6, lora_dropout=0.5, task_type="CAUSAL_LM", **options)
    model = peft.get_peft_model(base, config).eval()
    tiny.nudge(model)
    model.save_pretrained(folder / "adapter")
    return model


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_rslora": True, "rank_pattern": {"v_proj": 3}},
        {"use_dora": True},
        {"modules_to_save": ["lm_head"]},
        {"target_modules": ["embed_tokens", "q_proj"]},
    ],
    ids=lambda options: "-".join(options),
)
def test_an_adapter_from_peft_is_continued_without_its_dropout(tmp_path, options):
    model = peft_adapter(tmp_path, **options)
    policy = tiny.policy(tmp_path / "adapter", {})
    assert not isinstance(policy.engine, PlainEngine)
    with lora_dropout(policy.model):
        ours, theirs = policy.logprobs(GROUPS), tiny.logprobs(model, GROUPS)
    tiny.assert_close(ours, theirs)
    tiny.assert_close(tiny.gradients(policy.model, ours), tiny.gradients(model, theirs))


def test_embeddings_that_came_with_an_adapter_are_saved_again(tmp_path):
    model = peft_adapter(tmp_path)
    model.get_input_embeddings().weight.data *= 2
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    policy = tiny.policy(tmp_path / "adapter", {})
    save_model(policy.model, policy.tokenizer, tmp_path / "saved")
    tiny.assert_close(
        tiny.policy(tmp_path / "saved").logprobs(GROUPS), tiny.logprobs(model, GROUPS)
    )


def test_full_training_starts_from_the_merged_adapter(tmp_path):
    model = peft_adapter(tmp_path)
    policy = tiny.policy(tmp_path / "adapter", FULL)
    tiny.assert_close(policy.logprobs(GROUPS), tiny.logprobs(model, GROUPS))
    assert all(w.requires_grad and "lora" not in n for n, w in policy.model.named_parameters())


@pytest.mark.parametrize(
    "change", [{"lora_rank": 8}, {"lora_alpha": 1}, {"lora_targets": "k_proj"}, {"add_tokens": "x"}]
)
def test_a_continued_adapter_keeps_its_shape(tmp_path, change):
    peft_adapter(tmp_path)
    tiny.policy(tmp_path / "adapter", {"lora_rank": 2, "lora_alpha": 6, "lora_targets": "q_proj"})
    with pytest.raises(UserError, match=f"--{next(iter(change)).replace('_', '-')} cannot change"):
        tiny.policy(tmp_path / "adapter", change)


@pytest.mark.parametrize("targets", [["qproj"], ["q_proj", "vproj"]])
def test_an_unknown_lora_target_is_refused(tmp_path, targets):
    with pytest.raises(UserError, match=rf"(?s){targets[-1]}.*--lora-targets"):
        tiny.policy(tiny.save(tmp_path, "llama"), {"lora_targets": targets})


@pytest.mark.parametrize("train", [LORA, FULL], ids=["lora", "full"])
@pytest.mark.parametrize("kind", ["gpt2", "llama", "t5", "flan", "bart"])
def test_added_tokens_train_save_and_reload(tmp_path, kind, train):
    base, saved = tmp_path / "base", tmp_path / "saved"
    if kind == "flan":
        # Flan-T5 has spare rows. Past those, PEFT's own loader would tie the head as it resizes.
        rows = 32 if train is LORA else 24
        tiny.untie_head(tiny.save(base, "t5", tie_word_embeddings=False, vocab_size=rows))
    else:
        tiny.save(base, kind)
    policy = tiny.policy(base, {**train, "add_tokens": ["<new>", "good", "<other>"]})
    new, other = policy.tokenizer.convert_tokens_to_ids(["<new>", "<other>"])
    assert (new, other) == (24, 25)

    def among_old_tokens(model):
        return [row[:, :24].log_softmax(-1) for row in tiny.log_softmaxes(model, GROUPS)]

    tiny.assert_close(among_old_tokens(policy.model), among_old_tokens(tiny.policy(base).model))

    # The two tokens begin alike, so only their own rows can tell them apart.
    groups = [([3, new], [[5, 0]]), ([3, other], [[5, 0]]), ([4], [[new], [other]])]
    fit(policy, [([3, new], [[5, new]]), ([4, other], [[6, 0]])])
    trained = policy.logprobs(groups)
    assert not trained[0].allclose(trained[1], atol=1e-3)
    assert not trained[2].allclose(trained[3], atol=1e-3)

    save_model(policy.model, policy.tokenizer, saved)
    tiny.assert_close(tiny.policy(saved).logprobs(groups), trained)
    task = "Seq2SeqLM" if policy.codec.encoder_decoder else "CausalLM"
    library, prefix = (
        (peft, "AutoPeftModelFor") if train is LORA else (transformers, "AutoModelFor")
    )
    alone = getattr(library, prefix + task).from_pretrained(saved)
    tiny.assert_close(tiny.logprobs(alone, groups), trained)
    assert transformers.AutoTokenizer.from_pretrained(saved).encode("<other>") == [other]
