"""Where rotary frequencies depend on a row's length, other rows change nothing."""

import pytest
import tiny
import torch
import transformers

from upweight.engine.sampler import SamplingParams
from upweight.models.scorer import ScorerSettings, build_scorer
from upweight.models.storage.source import ModelSource
from upweight.rewards.runner import Runner
from upweight.runtime.cache import Cache

SWITCH = 12
_LONG = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0, 5.0, 9.0, 30.0]}
_LONG |= {"original_max_position_embeddings": SWITCH, "factor": 4.0}
_DYNAMIC = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 100.0}
_BY_LAYER = {"full_attention": _DYNAMIC, "sliding_attention": {"rope_type": "default"}}
MODELS = {
    "phi3": {"rope_parameters": _LONG, "original_max_position_embeddings": SWITCH},
    "llama": {"rope_parameters": _DYNAMIC, "max_position_embeddings": SWITCH},
    "gemma3_text": {"rope_parameters": _BY_LAYER, "max_position_embeddings": SWITCH},
}


@pytest.fixture(scope="module", params=MODELS)
def folder(request, tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("model"), request.param, **MODELS[request.param])


@pytest.mark.parametrize("engine", ["auto", "plain", "static"])
def test_each_row_has_the_logprobs_that_transformers_gives_it_alone(folder, engine):
    groups = tiny.groups((9, 14, 2, 4, 5), (3, 3), (15, 2))
    expected = []
    for prompt, answers, *_ in groups:
        for answer in answers:
            model = transformers.AutoModelForCausalLM.from_pretrained(folder)  # It keeps a state.
            logits = model(torch.tensor([[*prompt, *answer[:-1]]])).logits[0, len(prompt) - 1 :]
            expected.append(logits.log_softmax(-1)[range(len(answer)), answer])
    policy = tiny.policy(folder, engine=engine)
    tiny.assert_close(policy.logprobs(groups), expected)
    tiny.assert_close(policy.logprobs([groups[0].select(2)]), expected[2:3])


@pytest.mark.parametrize("options", [{"temperature": 1.0, "samples": 2}, {"beams": 2}])
def test_samples_are_those_of_each_prompt_alone(folder, options):
    policy, params = tiny.policy(folder), SamplingParams(5, **options)
    prompts = [group.prompt for group in tiny.groups(*([n] for n in (2, 7, 8, 10, 12, 13, 20)))]
    keys = [[number] for number in range(len(prompts))]
    for prompt, key, rows in zip(prompts, keys, policy.sample(prompts, keys, params), strict=True):
        [alone] = policy.sample([prompt], [key], params)
        assert [row.ids for row in rows] == [row.ids for row in alone]
        tiny.assert_close([row.logprobs for row in rows], [row.logprobs for row in alone])


def test_a_reward_model_scores_a_row_as_it_does_alone(folder):
    settings = ScorerSettings.parse({"model": folder, "dtype": "float32", "device": "cpu"})
    model = build_scorer(ModelSource.find(settings), settings, regression=False).model
    ids = torch.tensor([[3, 4, 5, 6] + [0] * 16, [7] * 20])
    together = model(input_ids=ids, attention_mask=(ids > 0).long()).logits
    tiny.assert_close(together[:1], model(input_ids=ids[:1, :4]).logits)


def test_a_reward_scores_a_row_as_it_does_alone(folder):
    def forward(model, rows):
        ids = torch.tensor([[*row["input_ids"], *[0] * 20][:20] for row in rows])
        ids = ids[:, : max(len(row["input_ids"]) for row in rows)]
        return model(input_ids=ids, attention_mask=(ids > 0).long()).last_hidden_state[:, 9]

    model = transformers.AutoModel.from_pretrained(folder)
    run = Runner(model, forward, "tenth state", Cache(None), "cpu")
    short, long = {"input_ids": list(range(3, 13))}, {"input_ids": [7] * 20}
    tiny.assert_close(torch.tensor(run([short, long])[0]), torch.tensor(run([short])[0]))
