"""No decoding path draws an id that is no token, or a token from logits that overflowed."""

import pytest
import tiny
import torch
import toy
import transformers

import upweight
from upweight.engine.sampler import SamplingParams
from upweight.errors import UserError

TOKENS = len(tiny.VOCABULARY)
PROMPTS, KEYS = [[3, 4, 5], [6]], [[0], [1]]
PATHS = [
    ("llama", "auto", {}),
    ("llama", "auto", {"temperature": 0.7, "samples": 4}),
    ("llama", "auto", {"temperature": 1.0, "top_k": 30, "top_p": 0.9, "repetition_penalty": 1.5}),
    ("llama", "static", {"temperature": 0.7, "samples": 4}),
    ("llama", "static", {"repetition_penalty": 1.5}),
    ("llama", "plain", {"temperature": 0.7, "samples": 4}),
    ("llama", "auto", {"beams": 3}),
    ("t5", "auto", {"temperature": 0.7, "samples": 4}),
]


def changed(folder, architecture, change, **options):
    tiny.save(folder, architecture, **options)
    kind = "AutoModelForSeq2SeqLM" if architecture == "t5" else "AutoModelForCausalLM"
    model = getattr(transformers, kind).from_pretrained(folder)
    with torch.no_grad():
        change(model)
    model.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("scale", [1, 100])
@pytest.mark.parametrize(("architecture", "engine", "options"), PATHS)
def test_spare_rows_are_never_drawn(tmp_path, architecture, engine, options, scale):
    def favour(model):
        model.lm_head.weight[TOKENS:] *= scale

    policy = tiny.policy(changed(tmp_path, architecture, favour, vocab_size=64), engine=engine)
    params = SamplingParams(8, **options)
    for prompt, rows in zip(PROMPTS, policy.sample(PROMPTS, KEYS, params), strict=True):
        for row in rows:
            assert max(row.ids) < TOKENS
            if params.beams == 1:
                [own] = tiny.logprobs(policy.model, [(prompt, [row.ids])], params.temperature or 1)
                tiny.assert_close(torch.tensor(row.logprobs), own, 1e-3)


def test_spare_rows_open_no_sampling_gap(tmp_path):
    model = tiny.save(tmp_path / "model", "llama", vocab_size=64)
    given = {"data": toy.prompts(4), "reward": toy.reward, "val": "none", "test": "none"}
    run = toy.train(tmp_path / "run", model=model, method="grpo", steps=1, **given)
    assert abs(toy.updates(run)[0]["sampling_gap"]) < 1e-4


def overflowing(model):
    """Its weights fit float16, and its activations do not."""
    for name, weight in model.named_parameters():
        if name.endswith(("up_proj.weight", "down_proj.weight")):
            weight *= 1e3
        elif name.endswith("decoder.final_layer_norm.weight"):
            weight *= 6e4


@pytest.mark.parametrize(("architecture", "engine", "options"), PATHS)
def test_sampling_refuses_logits_that_overflow(tmp_path, architecture, engine, options):
    folder, params = changed(tmp_path, architecture, overflowing), SamplingParams(4, **options)
    assert tiny.policy(folder, engine=engine).sample(PROMPTS, KEYS, params)
    with pytest.raises(UserError, match="--dtype"):
        tiny.policy(folder, engine=engine, dtype="float16").sample(PROMPTS, KEYS, params)


def test_scoring_streaming_and_the_commands_refuse_them_too(tmp_path):
    given = {"model": changed(tmp_path / "model", "llama", overflowing), "dtype": "float16"}
    policy, shown = upweight.load_policy(**given), []
    for use in (
        lambda: policy.logprobs(tiny.groups((3, 2))),
        lambda: policy.decoder.stream(PROMPTS[0], [0], SamplingParams(4), shown.append),
        lambda: upweight.generate(prompt="the film", **given),
        lambda: upweight.evaluate(
            data=toy.prompts(2), reward=toy.reward, out=tmp_path / "out", **given
        ),
    ):
        with pytest.raises(UserError, match="--dtype"):
            use()
    assert not shown
