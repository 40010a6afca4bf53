"""Mixtures of experts and hybrids, against plain transformers and PEFT."""

import json
import logging
from pathlib import Path

import peft
import pytest
import tiny
import torch
import toy
import transformers
from launching import launch

from upweight.commands.export import export
from upweight.engine.choice import choose_engine
from upweight.engine.sampler import SamplingParams
from upweight.errors import UserError
from upweight.models.layers.adapters import lora_dropout, trainable
from upweight.models.reference import Reference
from upweight.models.storage.saving import save_model
from upweight.settings.commands import ExportSettings

LLAMA = tiny.ARCHITECTURES["llama"]
ROUTED = {**LLAMA, "num_experts_per_tok": 2}
FAMILIES = {
    **{name: tiny.ARCHITECTURES[name] for name in ("qwen3_moe", "mixtral", "gpt_oss")},
    # Its shared expert's layers have the names that PEFT takes for the fused experts'.
    "qwen2_moe": {**ROUTED, "num_experts": 4, "moe_intermediate_size": 16}
    | {"shared_expert_intermediate_size": 16, "num_hidden_layers": 3},
    "llama4_text": {**ROUTED, "num_local_experts": 4, "intermediate_size_mlp": 32},
    "falcon_h1": {**LLAMA, "mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_head": 8}
    | {"mamba_d_state": 4, "mamba_chunk_size": 4},
}
GROUPS = tiny.groups((6, 4, 1), (2, 3))
SHORT = {"method": "nll", "steps": 2, "val": "none", "test": "none", "lora_rank": 2, "lr": 0.02}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiny, "ARCHITECTURES", FAMILIES)
        return {name: tiny.save(tmp_path_factory.mktemp(name), name) for name in FAMILIES}


def plain(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize("family", FAMILIES)
def test_it_trains_and_is_the_same_model_in_peft_and_when_merged(tmp_path, folders, family):
    policy = tiny.policy(folders[family], {"lora_rank": 2, "activation_checkpointing": True})
    weights = trainable(policy.model)
    assert any("experts" in name for name in weights) == (family != "falcon_h1")
    start = {name: weight.detach().clone() for name, weight in weights.items()}
    tiny.nudge(policy.model)
    logprobs = policy.logprobs(GROUPS)
    assert all(gradient.any() for gradient in tiny.gradients(policy.model, logprobs).values())
    with Reference(policy, lambda _: start).active() as reference:
        tiny.assert_close(reference.logprobs(GROUPS), tiny.logprobs(plain(folders[family]), GROUPS))
    assert [states.shape for _, states in policy.prompt_states([[3, 4, 5]])] == [(3, 32)]

    save_model(policy.model, policy.tokenizer, adapter := tmp_path / "adapter")
    merged = plain(export(ExportSettings(run=adapter, out=tmp_path / "merged", merge=True)))
    for model in (peft.PeftModel.from_pretrained(plain(folders[family]), adapter), merged):
        tiny.assert_close(tiny.logprobs(model, GROUPS), logprobs)
    tiny.assert_close(tiny.policy(adapter, {}).logprobs(GROUPS), logprobs)
    [[rollout], _] = policy.sample([[3, 4], [5, 6, 7]], [(0,), (1,)], SamplingParams(4))
    assert rollout.ids == merged.generate(torch.tensor([[3, 4]]), max_new_tokens=4)[0, 2:].tolist()


@pytest.mark.parametrize(
    ("family", "targets"),
    [("qwen3_moe", []), ("mixtral", []), ("qwen3_moe", ["q_proj", "gate_proj", "up_proj"])],
)
def test_the_adapter_has_the_shape_of_pefts_own(folders, family, targets):
    ours = tiny.policy(folders[family], {"lora_rank": 2, "lora_targets": targets}).model
    config = peft.LoraConfig(r=2, lora_alpha=4, target_modules=targets or "all-linear")
    theirs = peft.get_peft_model(plain(folders[family]), config)

    def shape(model):
        scales = [layer.scaling for layer in model.modules() if hasattr(layer, "lora_A")]
        return {name: weight.shape for name, weight in trainable(model).items()}, scales

    assert shape(ours) == shape(theirs)


def test_dropout_still_reaches_the_ordinary_layers(folders):
    policy = tiny.policy(folders["mixtral"], {"lora_dropout": 0.5})
    tiny.nudge(policy.model)
    with lora_dropout(policy.model):
        assert not torch.equal(policy.score(GROUPS).logprobs, policy.score(GROUPS).logprobs)


def test_an_adapter_of_only_the_shared_experts_loads(tmp_path, folders):
    model = transformers.AutoModelForCausalLM.from_pretrained(folders["qwen2_moe"])
    layers = [name for name, _ in model.named_modules() if name.endswith("_proj")]
    policy = tiny.policy(folders["qwen2_moe"], {"lora_targets": layers})
    tiny.nudge(policy.model)
    save_model(policy.model, policy.tokenizer, tmp_path)
    assert "up_proj" in peft.PeftConfig.from_pretrained(tmp_path).target_modules
    tiny.assert_close(tiny.policy(tmp_path).logprobs(GROUPS), policy.logprobs(GROUPS))


def first_update(out, **settings):
    return toy.updates(toy.train(out, **SHORT | {"steps": 1} | settings))[0]


def test_the_router_loss_is_transformers_own_on_each_row_however_they_are_batched(
    tmp_path, folders
):
    rows = [{"prompt": "the film was", "completion": "very good fun"}]
    rows += [{"prompt": "a plot", "completion": "dull"}]
    model, losses = plain(folders["qwen3_moe"]), []
    for row in rows:
        ids = torch.tensor([tiny.tokenizer().encode(f"{row['prompt']} {row['completion']}")])
        losses.append(model(ids, output_router_logits=True).aux_loss.item())
    expected = (4 * losses[0] + 2 * losses[1]) / 6  # by trained tokens, with the end token

    given = {"model": folders["qwen3_moe"], "data": toy.write(tmp_path / "rows.jsonl", rows)}
    without = first_update(tmp_path / "without", **given)
    whole, split = (
        first_update(tmp_path / f"{n}", router_aux_loss_coef=5, micro_batch_tokens=n, **given)
        for n in (100, 1)
    )
    assert whole["loss/router"] == pytest.approx(expected, rel=1e-5)
    assert whole["loss"] == pytest.approx(without["loss"] + 5 * expected, rel=1e-5)
    assert whole["grad_norm"] != pytest.approx(without["grad_norm"], rel=1e-3)
    for key in ("loss", "loss/router", "grad_norm"):
        assert split[key] == pytest.approx(whole[key], rel=1e-4)


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "gpt_oss", "qwen2_moe"])
def test_the_router_loss_counts_a_shared_prompt_in_each_of_its_sequences(folders, family):
    policy = tiny.policy(folders[family], {"lora_rank": 2, "activation_checkpointing": True})
    tiny.nudge(policy.model)
    policy.engine = choose_engine(policy.engine.collator, torch.float32, False, router_loss=True)
    own = [
        policy.model(
            torch.tensor([prompt + answer[:-1]]), output_router_logits=True, use_cache=False
        ).aux_loss.expand(len(answer))
        for prompt, answers, *_ in GROUPS
        for answer in answers
    ]
    ours = policy.states(GROUPS).router_loss
    tiny.assert_close(ours, torch.cat(own))
    tiny.assert_close(tiny.gradients(policy.model, [ours]), tiny.gradients(policy.model, own))


def test_the_router_loss_needs_a_router(tmp_path, folders, toy_logs, toy_pairs):
    given = {"data": toy_logs, "router_aux_loss_coef": 0.01}
    assert first_update(tmp_path / "a", model=folders["llama4_text"], **given)["loss/router"] > 0
    with pytest.raises(UserError, match="falcon_h1 is none"):
        first_update(tmp_path / "b", model=folders["falcon_h1"], **given)
    with pytest.raises(UserError, match="--router-aux-loss-coef"):
        given |= {"data": toy_pairs, "method": "reward_model"}
        first_update(tmp_path / "c", model=folders["mixtral"], **given)


def test_quantizing_says_when_experts_stay_whole(folders, llama, caplog):
    with caplog.at_level(logging.WARNING, "upweight"):
        tiny.policy(llama, quantize="nf4")
        assert "--quantize leaves" not in caplog.text
        policy = tiny.policy(folders["mixtral"], {}, quantize="nf4")
    # All but the attention's 2 * 3,072 of 57,184 weights.
    assert "--quantize leaves 89% of the weights whole" in caplog.text
    tiny.nudge(policy.model)
    assert all(g.any() for g in tiny.gradients(policy.model, policy.logprobs(GROUPS)).values())


def test_mxfp4_is_refused_for_training_until_it_is_dequantized(tmp_path, folders, toy_logs):
    plain(folders["gpt_oss"]).save_pretrained(folder := tmp_path / "mxfp4")
    tiny.tokenizer().save_pretrained(folder)
    config = json.loads(Path(folder, "config.json").read_bytes())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    Path(folder, "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match="stored as mxfp4, which cannot be trained"):
        first_update(tmp_path / "refused", model=folder, data=toy_logs)
    dequantized = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=transformers.Mxfp4Config(dequantize=True)
    )
    assert first_update(tmp_path / "run", model=dequantized, data=toy_logs)["grad_norm"] > 0


def train_sharded(out, settings):
    return first_update(out, parallel="fsdp", **settings)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="upweight refuses this on an older torch")
def test_sharded_experts_get_the_same_gradient(tmp_path, folders, toy_logs):
    given = {"model": folders["qwen3_moe"], "data": toy_logs, "router_aux_loss_coef": 1}
    alone = first_update(tmp_path / "alone", **given)
    for shared in launch(train_sharded, tmp_path / "sharded", given):
        for key in ("loss", "loss/router", "grad_norm"):
            assert shared[key] == pytest.approx(alone[key], rel=1e-4)
