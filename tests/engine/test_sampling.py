import json
from dataclasses import replace

import pytest
import tiny
import torch
import transformers

from upweight.data.records import Group
from upweight.engine.sampler import Sampler, SamplingParams

pytestmark = pytest.mark.any_device

PROMPTS = [[5, 0, 7, 8, 9, 3, 4], [6], [10, 11, 12], [4, 4, 13, 14, 15]]
KEYS = [(1, place) for place in range(len(PROMPTS))]
WARM = SamplingParams(max_tokens=9, temperature=1.5, samples=3)
ENGINES = ["auto", "plain"]
SOME_STOPS = [0, 5, 9]


def ids(groups):
    return [[sample.ids for sample in samples] for samples in groups]


def declare(file, **values):
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


def stopping_often(folder, architecture):
    tiny.save(folder, architecture)
    declare(folder / "generation_config.json", eos_token_id=SOME_STOPS)
    return folder


@pytest.mark.parametrize("architecture", [name for name in tiny.ARCHITECTURES if name != "bert"])
def test_engines_draw_alike_and_report_the_scored_logprobs(tmp_path, architecture):
    stopping_often(tmp_path, architecture)
    fast, plain = (tiny.policy(tmp_path, {"lora_rank": 2}, engine=engine) for engine in ENGINES)
    tiny.nudge(fast.model)
    tiny.nudge(plain.model)
    drawn, twins = (policy.sample(PROMPTS, KEYS, WARM) for policy in (fast, plain))
    assert ids(drawn) == ids(twins)
    assert len({len(answer) for answers in ids(drawn) for answer in answers}) > 1
    with torch.no_grad():
        scored = plain.logprobs(list(zip(PROMPTS, ids(drawn), strict=True)), WARM.temperature)
    for groups in (drawn, twins):
        tiny.assert_close([torch.tensor(s.logprobs) for group in groups for s in group], scored)


@pytest.mark.parametrize("architecture", ["qwen2", "t5"])
def test_sampled_values_and_entropies_equal_scored_ones(tmp_path, device, architecture):
    policy = tiny.policy(stopping_often(tmp_path, architecture))
    direction = torch.randn(32).to(device)
    drawn = policy.sample(PROMPTS, KEYS, WARM, lambda hidden: hidden @ direction)
    groups = list(map(Group, PROMPTS, ids(drawn)))
    samples = [sample for group in drawn for sample in group]
    scores = policy.score(groups, value_head=lambda hidden: hidden @ direction)
    values = torch.tensor([value for sample in samples for value in sample.values])
    tiny.assert_close(values, scores.values[scores.mask])
    rows = tiny.log_softmaxes(policy.model, groups, WARM.temperature)
    entropies = [-(row.exp() * row).sum(-1) for row in rows]
    tiny.assert_close([torch.tensor(sample.entropies) for sample in samples], entropies)


@pytest.mark.parametrize("architecture", ["gpt2", "bart"])
def test_an_answer_depends_on_its_key_and_not_on_its_batch(tmp_path, architecture):
    policy = tiny.policy(stopping_often(tmp_path, architecture))
    together = ids(policy.sample(PROMPTS, KEYS, WARM))
    assert ids(policy.sample(PROMPTS[::-1], KEYS[::-1], WARM)) == together[::-1]
    assert ids(policy.sample(PROMPTS, KEYS, replace(WARM, samples=1))) == [g[:1] for g in together]
    assert ids(policy.sample(PROMPTS, KEYS[::-1], WARM)) != together
    policy.hardware.micro_batch_tokens = 1
    assert ids(policy.sample(PROMPTS, KEYS, WARM)) == together


PROBABILITIES = torch.tensor([0.1, 0.4, 0.0, 0.2, 0.3])


def first_tokens(count, **options):
    params = SamplingParams(1, samples=count, **options)
    sampler = Sampler([[1]], [(0,)], params, lambda *_: False, True, torch.device("cpu"))
    return sampler.step(PROBABILITIES.log().repeat(count, 1) + 7)[0], sampler.rollouts


@pytest.mark.parametrize(
    ("options", "odds"),
    [
        ({"temperature": 1}, [1, 4, 0, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 0, 4, 9]),
        ({"temperature": 0.5, "top_k": 3}, [0, 16, 0, 4, 9]),
        ({"temperature": 1, "top_k": 99}, [1, 4, 0, 2, 3]),
        ({"temperature": 1, "top_p": 0.6}, [0, 4, 0, 0, 3]),
        ({"temperature": 1, "top_p": 0.01}, [0, 1, 0, 0, 0]),
        ({"temperature": 1, "top_k": 3, "top_p": 0.75}, [0, 4, 0, 0, 3]),  # 7/9 of the top three
        ({"temperature": 1, "repetition_penalty": 2}, [1, 1.6, 0, 2, 3]),  # the prompt's 0.4²
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
    ],
)
def test_frequencies_follow_the_options_and_logprobs_the_full_softmax(options, odds):
    tokens, rows = first_tokens(1500, **options)
    expected = torch.tensor(odds) / sum(odds)
    frequencies = tokens.bincount(minlength=5) / len(tokens)
    assert (frequencies - expected).abs().max() < 0.045  # 3.5 standard errors
    assert not frequencies[expected == 0].any()
    full = (PROBABILITIES.log() / (options["temperature"] or 1)).log_softmax(-1)
    tiny.assert_close(torch.tensor([row.logprobs[0] for row in rows]), full[tokens])


@pytest.mark.parametrize(
    ("architecture", "file"), [("gpt2", "generation_config.json"), ("bart", "config.json")]
)
def test_the_checkpoints_decoding_options_never_leak(tmp_path, architecture, file):
    decodings = [WARM, SamplingParams(6), SamplingParams(6, beams=2)]
    clean = tiny.policy(tiny.save(tmp_path, architecture))
    expected = [ids(clean.sample(PROMPTS, KEYS, decoding)) for decoding in decodings]
    if file == "config.json":  # where old checkpoints keep them
        (tmp_path / "generation_config.json").unlink()
    declare(
        tmp_path / file,
        **{"do_sample": True, "top_k": 2, "top_p": 0.3, "temperature": 0.1, "num_beams": 3},
        **{"forced_bos_token_id": 7, "forced_eos_token_id": 8, "suppress_tokens": [3, 4, 5, 6]},
        **{"repetition_penalty": 9.0, "no_repeat_ngram_size": 1, "length_penalty": 5.0},
        **{"min_length": 30, "max_length": 31, "bad_words_ids": [[9]], "num_return_sequences": 2},
    )
    for engine in ENGINES:
        policy = tiny.policy(tmp_path, engine=engine)
        assert [ids(policy.sample(PROMPTS, KEYS, decoding)) for decoding in decodings] == expected
        assert policy.model.generation_config.top_k == 2


@pytest.mark.parametrize("engine", ENGINES)
def test_every_declared_stop_token_ends_an_answer_but_not_a_prompt(tmp_path, engine):
    tiny.save(tmp_path, "llama", eos_token_id=9)
    declare(tmp_path / "generation_config.json", eos_token_id=[5, 6])
    stops = {0, 5, 6, 9}  # 0 is the tokenizer's
    decoding = SamplingParams(4, temperature=5, samples=64)
    [samples] = tiny.policy(tmp_path, engine=engine).sample([[5, 3, 0]], [(0,)], decoding)
    assert {sample.ids[-1] for sample in samples if sample.stopped} == stops
    assert any(not sample.stopped for sample in samples)
    for sample in samples:
        assert not stops & set(sample.ids[:-1])
        assert sample.stopped == (sample.ids[-1] in stops)
        assert sample.stopped or len(sample.ids) == 4


@pytest.mark.parametrize("engine", ENGINES)
def test_a_stop_string_ends_an_answer_and_is_cut_from_its_text(tmp_path, engine):
    policy = tiny.policy(tiny.save(tmp_path), engine=engine)
    decoding = SamplingParams(8, temperature=1.5)
    [[free]] = policy.sample(PROMPTS[:1], KEYS[:1], decoding)
    words = policy.tokenizer.convert_ids_to_tokens(free.ids)
    assert len(words) > 4
    stop = [f"{words[2]} {words[3][0]}"]  # It spans two tokens, and ends inside the second.
    [[cut]] = policy.sample(PROMPTS[:1], KEYS[:1], replace(decoding, stop=stop))
    assert (cut.ids, cut.stopped) == (free.ids[:4], True)
    assert policy.decoder.text(cut.ids, stop).split() == words[:2]


def test_prompts_run_once_and_finished_rows_leave_the_batch(tmp_path):
    policy = tiny.policy(stopping_often(tmp_path, "llama"))
    policy.decoder.static, fed = None, []  # The static mode keeps its shapes.
    policy.model.base_model.register_forward_hook(lambda _, __, out: fed.append(out[0].shape[1]))
    lengths = [len(a) for answers in ids(policy.sample(PROMPTS, KEYS, WARM)) for a in answers]
    going_on = [sum(length > step for length in lengths) for step in range(1, max(lengths))]
    assert fed == [sum(map(len, PROMPTS)), *going_on]
    assert going_on[-1] < going_on[0]


def test_the_encoder_runs_once_and_finished_rows_leave_the_decoder(tmp_path):
    policy = tiny.policy(stopping_often(tmp_path, "bart"))
    fed = []
    for part in (policy.model.get_encoder(), policy.model.get_decoder()):
        part.register_forward_hook(lambda _, __, output: fed.append(len(output[0])))
    lengths = [len(a) for answers in ids(policy.sample(PROMPTS, KEYS, WARM)) for a in answers]
    going_on = [sum(length > step for length in lengths) for step in range(1, max(lengths))]
    assert fed == [len(PROMPTS), len(PROMPTS), *going_on]
    assert going_on[-1] < going_on[0]


@pytest.mark.parametrize("architecture", ["gpt2", "gemma2", "t5", "bart"])
def test_greedy_and_beam_search_equal_transformers(tmp_path, architecture):
    policy = tiny.policy(stopping_often(tmp_path, architecture))
    auto = getattr(transformers, type(policy.model).__name__)
    model = auto.from_pretrained(tmp_path, attn_implementation="eager")
    cases = []
    for beams, penalty in [(1, 1.0), (3, 1.0), (2, 2.5)]:
        drawn = policy.sample(
            PROMPTS, KEYS, SamplingParams(6, beams=beams, repetition_penalty=penalty)
        )
        cases += [(beams, penalty, *pair) for pair in zip(PROMPTS, drawn, strict=True)]
    for beams, penalty, prompt, [sample] in cases:
        row = torch.tensor([prompt])
        options = {"num_beams": beams, "repetition_penalty": penalty, "max_new_tokens": 6}
        if model.config.is_encoder_decoder and penalty != 1:
            # Ours spares the decoder's start token, which no answer has said.
            spared = transformers.RepetitionPenaltyLogitsProcessor(penalty, prompt_ignore_length=1)
            options |= {"repetition_penalty": 1.0, "logits_processor": [spared]}
        [expected] = model.generate(row, attention_mask=torch.ones_like(row), **options).tolist()
        assert sample.ids == expected[1 if model.config.is_encoder_decoder else len(prompt) :]
        assert sample.stopped == (sample.ids[-1] in SOME_STOPS)


@pytest.mark.parametrize("engine", ENGINES)
def test_answers_of_one_token(tmp_path, engine):
    policy = tiny.policy(tiny.save(tmp_path), engine=engine)
    longer = ids(policy.sample(PROMPTS, KEYS, WARM))
    shortest = ids(policy.sample(PROMPTS, KEYS, replace(WARM, max_tokens=1)))
    assert shortest == [[answer[:1] for answer in answers] for answers in longer]
