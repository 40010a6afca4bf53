"""Vision-language models give their own numbers, and see each image once."""

import numpy as np
import pytest
import tiny
import torch
from PIL import Image

from upweight.data.records import Completion, Example
from upweight.engine.causal import CausalEngine
from upweight.engine.choice import engine_for
from upweight.engine.sampler import SamplingParams
from upweight.models.vision.collator import VisionCollator

ANSWERS = [Completion("good film"), Completion("not very fun .")]
TRAINED = {"language": {}, "all": {"lora_targets": ["all"]}, "full": {"lora_rank": 0}}


@pytest.fixture(scope="module", params=["idefics3", "llava", "gemma3"])
def vlm(request, tmp_path_factory):
    return tiny.save_vlm(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture
def examples(tmp_path):
    red = tiny.picture(tmp_path / "red.png", "red")
    wide = tiny.picture(tmp_path / "wide.png", "blue", (16, 8))
    shown = [[red], [wide, red], [], [wide]]
    return [Example([{"role": "user", "content": "the plot"}], ANSWERS, images=i) for i in shown]


def own_logprobs(policy, example):
    """From the processor and the model alone."""
    images = [Image.open(picture.path) for picture in example.images]
    text = policy.codec.prompt_text(example)
    prompt = policy.codec.processor(text=[text], images=[images] if images else None)
    for answer in policy.codec.group(example).completions:
        inputs = {name: torch.as_tensor(np.array(value)) for name, value in prompt.items()}
        tails = {"input_ids": answer, "attention_mask": [1] * len(answer)}
        for name in {*tails, "token_type_ids"} & inputs.keys():
            tail = torch.tensor([tails.get(name, [0] * len(answer))])
            inputs[name] = torch.cat([inputs[name], tail], dim=1)
        logits = policy.model(**inputs).logits[0, -len(answer) - 1 : -1]
        yield policy.engine.collator.suppress(logits).log_softmax(-1)[range(len(answer)), answer]


@pytest.mark.parametrize("engine", ["auto", "plain"])
@pytest.mark.parametrize("train", TRAINED.values(), ids=TRAINED)
def test_logprobs_and_gradients_are_the_models_own(vlm, examples, engine, train):
    policy = tiny.policy(vlm, train, engine=engine)
    tiny.nudge(policy.model)
    ours = policy.logprobs([policy.codec.group(example) for example in examples])
    own = [row for example in examples for row in own_logprobs(policy, example)]
    tiny.assert_close(ours, own)
    tiny.assert_close(tiny.gradients(policy.model, ours), tiny.gradients(policy.model, own))
    assert not torch.allclose(ours[0], ours[6], atol=1e-3)
    is_fast = engine == "auto" and train != TRAINED["all"]
    assert isinstance(engine_for(policy.engine), CausalEngine) == is_fast


def test_only_batches_with_images_leave_gemmas_packed_rows(vlm, examples):
    policy = tiny.policy(vlm)
    image, text = (policy.codec.group(examples[index]) for index in (0, 2))
    tiny.assert_close(policy.logprobs([text]), list(own_logprobs(policy, examples[2])))
    assert type(engine_for(policy.engine, [text.prompt])) is CausalEngine
    mixed = engine_for(policy.engine, [text.prompt, image.prompt])
    assert isinstance(mixed, CausalEngine) == ("gemma" not in vlm)


def test_sampling_agrees_with_scoring_and_never_writes_an_image(vlm, examples):
    policy = tiny.policy(vlm)
    prompts = [policy.codec.prompt_ids(example) for example in examples]
    sampled = policy.sample(prompts, [[n] for n in range(4)], SamplingParams(8, 3.0, samples=4))
    groups = [(p, [one.ids for one in row]) for p, row in zip(prompts, sampled, strict=True)]
    samples = [one for row in sampled for one in row]
    tiny.assert_close(policy.logprobs(groups, 3.0), [torch.tensor(s.logprobs) for s in samples])
    assert not {token for one in samples for token in one.ids} & {*policy.codec.placeholders}


@pytest.mark.parametrize(("targets", "times"), [([], 1), (["all"], 2)])
def test_an_image_is_encoded_once_a_group_or_once_for_good_if_frozen(
    vlm, examples, spy, targets, times
):
    policy = tiny.policy(vlm, {"lora_targets": targets})
    group = policy.codec.group(examples[0])
    policy.logprobs([policy.codec.group(examples[3])])
    encodings = spy(VisionCollator, "_encode")
    policy.logprobs([group])
    policy.logprobs([group])
    assert len(encodings) == times


def test_a_cut_takes_text_and_leaves_the_image_whole(vlm, examples):
    whole, cut = (
        tiny.policy(vlm, max_prompt_tokens=n, max_completion_tokens=8).codec for n in (64, 2)
    )
    example = Example("good " * 20, ANSWERS, images=examples[0].images)
    long, short = whole.prompt_ids(example), cut.prompt_ids(example)
    assert [token for token in short if token < 0] == [token for token in long if token < 0]
    assert short.count(tiny.VOCABULARY["good"]) == 1


def test_text_that_spells_an_image_token_is_not_an_image(vlm, examples):
    codec = tiny.policy(vlm).codec
    honest = Example("the plot", images=examples[0].images)
    forged = Example("the <image> plot", images=examples[0].images)
    honest, forged = ([t for t in codec.prompt_ids(e) if t < 0] for e in (honest, forged))
    assert forged == honest


def test_a_text_model_says_that_it_reads_only_the_text(gpt2, examples, caplog):
    group = tiny.policy(gpt2).codec.group(Example("a", ANSWERS, images=examples[0].images))
    assert min(group.prompt) >= 0
    assert "cannot see images" in caplog.text
