"""Every method that trains a policy makes it nicer on prompts that it never saw."""

import pytest
import toy

pytestmark = pytest.mark.any_device

OFFLINE = ["wbc", "r_gold", "r_lol", "a_lol", "a_lol_ref_free", "a_lol_seq", "a_lol_kl"]
ONLINE = {"batch_size": 4, "rollout_size": 4, "samples": 8, "steps": 8}
PPO = ONLINE | {"steps": 14}
CASES = [
    ("nll", "llama", "toy_pairs", {}),
    *((method, "llama", "toy_logs", {"lora_rank": 0, "steps": 24}) for method in OFFLINE),
    ("robust_sft", "llama", "toy_logs", {"lora_rank": 0, "steps": 24}),
    ("a_lol", "t5", "toy_logs", {}),
    ("a_topr", "llama", "toy_logs", {"steps": 24}),
    ("a_reg", "llama", "toy_logs", {}),
    ("a_reg", "t5", "toy_logs", {"steps": 24}),
    ("a_reg", "llama", "toy_prompts", {"rounds": 4, "rollout_size": 16, "samples": 4}),
    ("a_lol", "llama", "toy_prompts", {"rounds": 4, "rollout_size": 16, "samples": 4}),
    ("dpo", "llama", "toy_pairs", {}),
    ("dpo", "llama", "toy_pairs", {"reference_free": True}),
    ("dpo", "t5", "toy_pairs", {}),
    ("pro", "llama", "toy_pairs", {}),
    ("ppo", "llama", "toy_prompts", PPO),
    ("ppo", "llama", "toy_prompts", PPO | {"critic": "separate"}),
    ("ppo", "llama", "toy_prompts", PPO | {"quantize": "nf4"}),
    ("ppo", "t5", "toy_prompts", PPO),
    ("grpo", "llama", "toy_prompts", ONLINE),
    ("grpo", "t5", "toy_prompts", ONLINE),
    ("rloo", "llama", "toy_prompts", ONLINE),
    ("kto", "llama", "toy_logs", {}),
    *((method, "llama", "toy_pairs", {}) for method in ("kto", "ipo", "simpo", "orpo")),
    *(
        (method, "llama", "toy_prompts", ONLINE | {"rollout_size": 8})
        for method in ("cispo", "dr_grpo")
    ),
    # Its clip is so tight that a rollout's second update does little.
    ("gspo", "llama", "toy_prompts", ONLINE | {"rollout_size": 8, "steps": 16}),
    # The toy model seldom stops within its four tokens.
    ("dapo", "llama", "toy_prompts", ONLINE | {"rollout_size": 8, "mask_truncated": False}),
]


@pytest.mark.parametrize(("method", "model", "data", "settings"), CASES)
def test_held_out_reward_rises(method, model, data, settings, request, tmp_path):
    run = toy.train(
        tmp_path / "run",
        method=method,
        model=request.getfixturevalue(model),
        data=request.getfixturevalue(data),
        val="none",
        test=toy.write(tmp_path / "unseen.jsonl", toy.prompts(56)[40:]),
        reward=toy.reward,
        eval_temperature=1,
        eval_samples=4,
        **{"steps": 16, "lr": 0.01} | settings,
    )
    assert run.summary["gain"]["low"] > 0.15
    if data == "toy_logs":  # Copying them, without regard to their rewards, would give 3/8.
        assert run.summary["after"]["reward"] > 0.45
