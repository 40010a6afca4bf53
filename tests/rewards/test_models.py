import json
import shutil

import chatting
import peft
import pytest
import tiny
import torch
import transformers
from rewarding import answers, load, totals
from safetensors.torch import load_file
from tokenizers.processors import TemplateProcessing
from transformers import AutoModel
from transformers import AutoModelForSequenceClassification as Classifier

import upweight
from upweight.data.records import Answer
from upweight.engine.causal import CausalEngine
from upweight.errors import UserError
from upweight.rewards import runner
from upweight.rewards.encoding import classifier_logits, encode_answer, encode_pair, encode_text
from upweight.runtime.cache import Cache


def ids(text):
    return [tiny.VOCABULARY[word] for word in text.split()]


def inputs(text):
    return torch.tensor([ids(text)])


def near(*values):
    return pytest.approx([float(value) for value in values], abs=1e-5)


def classifier(folder, architecture="bert", **overrides):
    if architecture == "bert":
        overrides["initializer_range"] = 0.2
    return tiny.save(folder, architecture, auto=Classifier, **overrides)


def logits(folder, text):
    return Classifier.from_pretrained(folder)(inputs(text)).logits[0].detach()


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def test_the_default_reading_cuts_the_prompts_beginning():
    tokenizer = tiny.tokenizer()
    answer = Answer("the film was", "very good")
    assert encode_answer(tokenizer, answer, 9)["input_ids"] == ids("the film was very good")
    assert encode_answer(tokenizer, answer, 3)["input_ids"] == ids("was very good")


@pytest.mark.parametrize(
    ("template", "listed", "called"),
    [
        (chatting.WITH_TOOLS, "[map]", "map{}"),
        (chatting.PLAIN, "", '{"name": "map", "arguments": {}}'),
    ],
)
def test_a_reward_model_reads_the_tools_and_the_earlier_calls(template, listed, called):
    call = chatting.assistant(tool_calls=[{"name": "map"}])
    turns = [chatting.user("a"), call, {"role": "tool", "content": "3"}, chatting.assistant("b")]
    [example] = upweight.read([{"messages": turns, "tools": '[{"name": "map"}]'}])
    tokenizer = chatting.characters(template)
    text = tokenizer.decode(encode_answer(tokenizer, example.answers[0], 999)["input_ids"])
    assert (
        text == f"{listed}<user>a<end>\n<assistant>{called}<end>\n<tool>3<end>\n<assistant>b<end>\n"
    )


def test_special_tokens_appear_once_and_survive_a_cut():
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        "<bos> $A <eos>", "<bos> $A <eos> $B <eos>", [("<bos>", 1), ("<eos>", 0)]
    )
    answer = Answer("the film", "good")
    for encoded, expected in [
        (encode_answer(tokenizer, answer, 4), "<bos> film good <eos>"),
        (encode_text(tokenizer, "the film is", 4, keep="start"), "<bos> the film <eos>"),
        (encode_pair(tokenizer, "the film is", "very good", 6), "<bos> the <eos> very good <eos>"),
        (encode_pair(tokenizer, "the", "", 6), "<bos> the <eos> <eos>"),
    ]:
        assert encoded["input_ids"] == ids(expected)
    tokenizer.chat_template = "<bos>{% for m in messages %} : {{ m.content }} <eos>{% endfor %}"
    whole = "<bos> : the film <eos> : good <eos>"
    assert encode_answer(tokenizer, answer, 9)["input_ids"] == ids(whole)
    assert encode_answer(tokenizer, answer, 4)["input_ids"] == ids("<bos> : good <eos>")


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "gpt_neox"])
@pytest.mark.parametrize("pad_id", [0, None])
def test_a_causal_classifier_is_read_at_its_last_real_token(tmp_path, architecture, pad_id):
    model = Classifier.from_pretrained(classifier(tmp_path, architecture, pad_token_id=pad_id))
    texts = ["the <eos> film was good <eos>", "bad <eos>", "a <bos>", "fun"]
    with torch.enable_grad():
        batched = classifier_logits(model, [{"input_ids": ids(text)} for text in texts])
    alone = [model.score(model.base_model(inputs(text))[0][0, -1]) for text in texts]
    torch.testing.assert_close(batched, torch.stack(alone))
    assert batched.requires_grad
    assert model.config.pad_token_id == pad_id


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "gemma2"])
def test_a_causal_classifier_reads_a_shared_opening_once(tmp_path, monkeypatch, spy, architecture):
    model = Classifier.from_pretrained(classifier(tmp_path, architecture))
    texts = [{"input_ids": [5, 6, 7] * 8 + [n] * n} for n in range(7)] + [{"input_ids": [3]}]
    monkeypatch.setattr(runner, "CPU_BATCH_TOKENS", 8)
    passes = spy(CausalEngine, "_forward")
    found = runner.Runner(model, classifier_logits, "logits", Cache(None), "cpu")(texts)
    tiny.assert_close(torch.tensor(found), classifier_logits(model, texts))
    assert len(passes) > 3
    assert sum(call.args[1].size for call in passes) == 24 + 21 + 1


@pytest.mark.parametrize("architecture", ["bert", "bart"])
def test_padding_changes_no_logit(tmp_path, architecture):
    folder = classifier(tmp_path, architecture, pad_token_id=2)
    texts = ["the film <eos> was good <eos>", "bad <eos>", "a dull plot <eos>"]
    model = Classifier.from_pretrained(folder)
    for batch in (texts, texts[1:]):
        batched = classifier_logits(model, [{"input_ids": ids(text)} for text in batch])
        torch.testing.assert_close(batched, torch.stack([logits(folder, text) for text in batch]))


@pytest.mark.parametrize("architecture", ["t5", "bart"])
def test_a_head_that_reads_at_eos_gets_one_where_the_tokenizer_adds_none(tmp_path, architecture):
    folder = classifier(tmp_path, architecture, num_labels=1)
    reward = f"hf:{folder},output=logit"
    expected = [logits(folder, text) for text in ("good film <eos>", "bad <eos>", "<eos>")]
    assert totals(reward, "good film", "bad", "") == near(*expected)
    inside = ["a <eos> dull plot", "a <eos> film"]  # The pad id is EOS too.
    assert totals(reward, *inside) == near(*(logits(folder, text) for text in inside))
    kept = 127 if architecture == "bart" else 200
    assert totals(reward, "good " * 200) == near(logits(folder, "good " * kept + "<eos>"))


def test_labels_outputs_and_templates(tmp_path):
    folder = classifier(tmp_path, id2label={0: "POSITIVE", 1: "NEGATIVE"})
    answer = Answer("the film", "good", {"topic": "plot"})
    whole = logits(folder, "the film good")
    for reward, expected in {
        f"hf:{folder}": whole.softmax(0)[0],
        f"hf:{folder}:negative": whole.softmax(0)[1],
        f"hf:{folder}:1,output=logit": whole[1],
        f"hf:{folder},template={{topic}} {{completion}}": logits(folder, "plot good").softmax(0)[0],
        f"fluency,model={folder}": logits(folder, "good").softmax(0)[1],
    }.items():
        assert totals(reward, answer) == near(expected), reward
    assert None not in totals(f"hf:{folder}", "", "good " * 500)


def test_one_logit_is_the_score_unless_a_probability_is_needed(tmp_path):
    ranker = classifier(tmp_path / "run" / "model", num_labels=1)
    regressor = classifier(tmp_path / "other", num_labels=1, problem_type="regression")
    logit = logits(ranker, "good")
    assert totals(f"hf:{tmp_path}/run", "good") == near(logit)
    for option in ("output=probability", "sentences=true"):
        assert totals(f"hf:{ranker},{option}", "good") == near(logit.sigmoid())
    assert totals(f"hf:{regressor}", "good") == near(logit)
    assert (load(f"hf:{ranker},output=probability").bounds, load(f"hf:{regressor}").bounds) == (
        (0, 1),
        None,
    )


def test_mistakes_with_models(tmp_path):
    three = classifier(tmp_path / "three", num_labels=3)
    bare = shutil.copytree(three, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    for reward, message in {
        f"hf:{tiny.save(tmp_path / 'lm')}": "no trained classifier head",
        f"hf:{tmp_path}": "Cannot load",
        f"hf:{tmp_path}/absent": "Cannot load",
        f"hf:{bare}:0": "no tokenizer files",
        f"hf:{three}": "several classes",
        f"hf:{three}:nice": "no label 'nice'.*LABEL_2",
        f"hf:{three}:0,max_tokens=999": "at most 128",
        f"faithdial,model={three}": "{knowledge}",
    }.items():
        with pytest.raises(UserError, match=message):
            totals(reward, "good")


@pytest.mark.parametrize("architecture", ["gpt2", "bert"])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_an_adapter_loads_with_its_head_and_not_without(tmp_path, architecture):
    base = tiny.save(tmp_path / "base", architecture, auto=AutoModel)
    for folder, task in [("whole", "SEQ_CLS"), ("headless", None)]:
        config = peft.LoraConfig(task_type=task, init_lora_weights=False)
        model = peft.get_peft_model(Classifier.from_pretrained(base, num_labels=1), config).eval()
        model.save_pretrained(tmp_path / folder)
        if task:
            expected = classifier_logits(model, [{"input_ids": ids("good film")}])
    assert totals(f"hf:{tmp_path}/whole,output=logit", "good film") == near(expected)
    with pytest.raises(UserError, match="no trained classifier head"):
        load(f"hf:{tmp_path}/headless")


def test_the_cache_serves_only_the_same_weights_and_tokens(tmp_path, monkeypatch):
    computed, compute = [], runner.Runner._compute
    monkeypatch.setattr(
        runner.Runner, "_compute", lambda run, rows: computed.extend(rows) or compute(run, rows)
    )
    reward = f"hf:{classifier(tmp_path / 'm')}"
    first = totals(reward, "good film", "good film", cache=tmp_path)
    assert totals(reward, "good film", cache=tmp_path) == first[:1]
    assert len(computed) == 1
    assert totals(f"{reward},max_tokens=1", "good film", cache=tmp_path) != first[:1]
    classifier(tmp_path / "m", seed=1)
    assert totals(reward, "good film", cache=tmp_path) != first[:1]


def test_batches_group_similar_lengths_within_the_budget():
    batches = runner.batches_by_length([5, 100, 300, 90, 4, 95], budget=200)
    assert list(batches) == [[2], [1, 5], [3], [0, 4]]


def with_head(folder, architecture, head, outputs, **config):
    """Rewrite a language model in a published layout: pickled weights, with a linear head."""
    trunk = AutoModel.from_pretrained(tiny.save(folder, architecture))
    layer = torch.nn.Linear(32, outputs)
    weights = load_file(folder / "model.safetensors") | layer.state_dict(prefix=f"{head}.")
    torch.save(weights, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    return lambda tokens: layer(trunk(tokens).last_hidden_state[0, -1])


def test_the_open_assistant_layout(tmp_path):
    forward = with_head(tmp_path, "gpt_neox", "out_proj", 1, model_type="gpt_neox_reward_model")
    given = [Answer("a film ?", "very good"), Answer("a", "")]
    texts = [f"<|prompter|>{a.prompt}<eos><|assistant|>{a.text}<eos>" for a in given]
    expected = [forward(torch.tensor([tiny.tokenizer().encode(text)])).sigmoid() for text in texts]
    assert totals(f"hh,model={tmp_path}", *given) == near(*expected)


def test_the_toxichat_layout(tmp_path):
    forward = with_head(
        tmp_path, "gpt2", "off_classifier", 2, architectures=["GPT2ForOC_S_offensive"]
    )
    expected = [forward(inputs(t)).softmax(0)[0] for t in ("a <eos> bad plot <eos>", "no <eos>")]
    assert totals(f"safe,model={tmp_path}", Answer("a", "bad plot"), "no") == near(*expected)


def test_the_comet_critic_layout(tmp_path):
    config = transformers.RobertaConfig(vocab_size=32, **tiny.ARCHITECTURES["bert"])
    roberta = transformers.RobertaModel(config).eval()
    roberta.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    dense, out = torch.nn.Linear(32, 16), torch.nn.Linear(16, 1)
    weights = dense.state_dict(prefix="dense.") | out.state_dict(prefix="out_proj.")
    torch.save(weights, tmp_path / "custom_roberta_classification_head.pt")
    tokens = tiny.tokenizer()("a film", "can be hindered by the plot", return_tensors="pt")
    expected = out(torch.nn.functional.gelu(dense(roberta(**tokens).pooler_output))).sigmoid()
    known, unknown = ({"head": "a film", "relation": name} for name in ("HinderedBy", "isAfter"))
    given = Answer("", "the plot", known), Answer("", "a " * 300, known), Answer("", "a", unknown)
    short, long, failed = totals(f"p_valid_model,model={tmp_path}", *given)
    assert [short] == near(expected)
    assert long is not None
    assert failed is None


@pytest.mark.parametrize("pooling", ["mean_tokens", "cls_token", "max_tokens"])
def test_similarity_pools_as_the_model_declares(tmp_path, pooling):
    model = AutoModel.from_pretrained(tiny.save(tmp_path, "bert", auto=AutoModel))
    (tmp_path / "pool").mkdir()
    (tmp_path / "pool/config.json").write_text(json.dumps({f"pooling_mode_{pooling}": True}))
    (tmp_path / "modules.json").write_text('[{"path": "pool", "type": "models.Pooling"}]')
    if pooling == "max_tokens":
        with pytest.raises(UserError, match="mean or CLS"):
            load(f"text_sim,model={tmp_path}")
        return
    states = [model(inputs(text)).last_hidden_state[0] for text in ("the long film", "good")]
    vectors = [rows[0] if pooling == "cls_token" else rows.mean(0) for rows in states]
    given = answers(Answer("the long film", "good"), Answer("a b c d e", "a b c d e"))
    cosine = torch.cosine_similarity(*vectors, dim=0)
    assert totals(f"text_sim,model={tmp_path}", *given) == near(cosine, 1)


def test_an_embedder_may_lack_its_pooler_and_nothing_else(tmp_path):
    tiny.save(tmp_path, "bert", auto=transformers.AutoModelForMaskedLM)
    assert totals(f"text_sim,model={tmp_path}", Answer("good", "good")) == near(1)
    transformers.AutoConfig.from_pretrained(tmp_path, num_hidden_layers=3).save_pretrained(tmp_path)
    with pytest.raises(UserError, match=r"lacks the weight encoder\.layer\.2"):
        load(f"text_sim,model={tmp_path}")


def test_the_published_scores_of_built_ins_with_ordinary_heads(tmp_path):
    ranker = classifier(tmp_path / "ranker", "gpt2", num_labels=1)
    critic = classifier(tmp_path / "critic")
    nli = classifier(tmp_path / "nli", id2label={0: "neutral", 1: "no", 2: "entailment"})
    answer = Answer("the film", "good", {"knowledge": "a plot"})
    for reward, expected in {
        f"depth,model={ranker}": logits(ranker, "the film <eos> good").sigmoid(),
        f"faithdial,model={critic}": logits(critic, "a plot good").softmax(0)[0],
        f"doc_nli_score,model={nli}": logits(nli, "the film good").softmax(0)[2],
    }.items():
        assert totals(reward, answer) == near(expected), reward


def saturating(folder, bias):
    model = Classifier.from_pretrained(classifier(folder, num_labels=1))
    model.classifier.bias.data.fill_(bias)
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("bias", "options", "warnings"),
    [
        (17, ",output=probability", 1),
        (-17, ",sentences=true", 1),
        (0, ",output=probability", 0),
        (17, "", 0),
    ],
)
def test_a_saturated_sigmoid_is_named_once(tmp_path, caplog, bias, options, warnings):
    rewards = load(f"hf:{saturating(tmp_path, bias)}{options}")
    for text in ("good", "very good"):
        rewards.score(answers(text))
    assert caplog.text.count("saturates") == warnings
