import subprocess
import sys

import pytest
import tiny
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from upweight.data.records import Completion, Example, Group
from upweight.data.tokenizing.codec import TextCodec, tokenize
from upweight.errors import UserError
from upweight.settings.prompts import PromptSettings

CHAT = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
ASK = [{"role": "user", "content": "hi"}]


def pieces(frame="$A", template=None):
    """Like sentencepiece, it adds a space to a text's start. Only "▁a" and "\\n\\n" merge."""
    tokens = ["<eos>", "<bos>", "<pad>", "▁", "▁a", "\n", "\n\n", *map(chr, range(33, 127))]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    backend = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("\n", "\n")]))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    backend.post_processor = processors.TemplateProcessing(
        single=frame, special_tokens=[("<eos>", 0), ("<bos>", 1)]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<eos>", bos_token="<bos>", pad_token="<pad>"
    )
    tokenizer.add_tokens(["<user>", "<assistant>", "<end>"], special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


def make(tokenizer, encoder_decoder=False, stop_ids=(), **settings):
    settings = PromptSettings(**settings)
    return TextCodec(tokenizer, settings, encoder_decoder=encoder_decoder, stop_ids=stop_ids)


def spell(codec, prompt, answer="", **columns):
    """The prompt's tokens and the answer's, each joined into a string."""
    example = Example(prompt, [Completion(answer)], columns)
    prompt_ids, [answer_ids], *_ = codec.group(example)
    assert prompt_ids == codec.prompt_ids(Example(prompt, columns=columns))
    assert codec.is_chat(example) or answer_ids == codec.completion_ids(example, answer)
    tokens = codec.tokenizer.convert_ids_to_tokens
    return "".join(tokens(prompt_ids)), "".join(tokens(answer_ids))


def test_the_real_eos_is_kept_when_pad_equals_eos():
    group = make(tiny.tokenizer()).group(Example("the film", [Completion("was good")]))
    assert group == Group([7, 5], [[9, 3, 0]])


def test_a_trailing_space_stays_in_the_prompt():
    assert spell(make(pieces()), "Q: ", "a") == ("▁Q:▁", "a<eos>")


@pytest.mark.parametrize("answer", ["abc", " abc", "  a b", "b\n\nc", "\nb", ""])
def test_an_answer_has_its_ids_in_context_and_decodes_to_itself(answer):
    codec = make(pieces())
    prompt, [ids], *_ = codec.group(Example("Q:", [Completion(answer)]))
    assert prompt + ids == codec.tokenizer(f"Q:{answer}<eos>").input_ids
    assert codec.decode(ids) == answer


@pytest.mark.parametrize(
    ("frame", "prompt", "expected"),
    [
        ("$A", "b", "▁b"),
        ("<bos> $A", "b", "<bos>▁b"),
        ("<bos> $A", "<bos>b", "<bos>b"),
        ("<bos> $A <eos>", "b", "<bos>▁b"),
        ("<bos> $A", "", "<bos>"),
        ("$A", "", "<bos>"),
    ],
)
def test_bos_appears_once_if_the_model_uses_it(frame, prompt, expected):
    assert spell(make(pieces(frame)), prompt, "c") == (expected, "c<eos>")


def test_a_chat_template_writes_the_only_bos_and_its_end_of_turn_closes_the_answer():
    codec = make(pieces("<bos> $A", "{{ bos_token }}" + CHAT), stop_ids=[9])
    assert spell(codec, ASK, "yo") == ("<bos><user>hi<end>\n<assistant>", "yo<end>")
    assert codec.stop_ids == {0, 9, codec.tokenizer.convert_tokens_to_ids("<end>")}


@pytest.mark.parametrize("answer", ["b", "b<eos>", "b<end>", "b<end><eos>"])
def test_an_answer_has_exactly_one_end_token(answer):
    codec = make(pieces(template=CHAT))
    assert spell(codec, ASK, answer)[1] == "b<end>"
    assert spell(codec, "Q", answer)[1] == "b<eos>"


def test_text_prompts_stay_text_unless_chat_is_set():
    assert spell(make(pieces(template=CHAT)), "hi", "b") == ("▁hi", "b<eos>")
    chat = make(pieces(template=CHAT), chat=True, prompt_template="{prompt}{mark}")
    assert spell(chat, "hi", "b", mark="?") == ("<user>hi?<end>\n<assistant>", "b<end>")


def test_the_users_chat_template_wins_and_its_space_precedes_the_answer():
    template = "{{ tone }}{% for m in messages %}{{ ' ' + m.content + '.' }}{% endfor %}"
    codec = make(pieces(template=CHAT), chat_template=template)
    assert spell(codec, ASK, "b", tone="X") == ("▁X▁hi.", "▁b<eos>")


def test_a_template_that_cannot_show_its_ending_warns_and_uses_eos(caplog):
    codec = make(pieces(), chat_template="{{ user.name }}:{{ messages[0].content }}")
    assert spell(codec, ASK, "b", user={"name": "X"}) == ("▁X:hi", "b<eos>")
    assert "answers end with EOS" in caplog.text


@pytest.mark.parametrize(("answer", "expected"), [("b", "▁b"), (" b", "▁b"), ("", "")])
def test_without_a_chat_template_answers_get_one_leading_space(answer, expected):
    prompt = "<bos>▁Human:▁hi\n\nAssistant:"
    assert spell(make(pieces("<bos> $A")), ASK, answer) == (prompt, expected + "<eos>")


def test_an_eos_inside_the_prompt_is_kept():
    assert spell(make(pieces(), prompt_template="{prompt}{eos}"), "b<eos>c")[0] == "▁b<eos>c<eos>"


@pytest.mark.parametrize(
    ("frame", "limit", "prompt", "answer"),
    [
        ("$A", 3, "cde", "xyz"),
        ("<bos> $A", 3, "<bos>de", "xyz"),
        ("<bos> $A", 4, "<bos>cde", "xyz<eos>"),
        ("<bos> $A", 1, "e", "x"),
    ],
)
def test_cuts_keep_bos_and_invent_no_eos(frame, limit, prompt, answer):
    codec = make(pieces(frame), max_prompt_tokens=limit, max_completion_tokens=limit)
    assert spell(codec, "bcde", "xyz") == (prompt, answer)


@pytest.mark.parametrize(
    ("frame", "prompt", "answer"),
    [
        ("$A <eos>", "cde<eos>", "▁x<eos>"),
        ("<bos> $A <eos>", "<bos>de<eos>", "<bos>▁x<eos>"),
        ("$A", "bcde", "▁x<eos>"),
    ],
)
@pytest.mark.parametrize("text", ["x", "x<eos>"])
def test_encoder_decoders_keep_the_tokenizers_special_tokens(frame, prompt, answer, text):
    codec = make(pieces(frame), encoder_decoder=True, max_prompt_tokens=4)
    assert spell(codec, "bcde", text) == (prompt, answer)
    assert codec.decode(codec.completion_ids(Example(""), text)) == "x"


def test_decode_hides_stop_bos_and_pad_but_not_added_tokens():
    tokenizer = pieces(template=CHAT)
    tokenizer.add_tokens(["<EOU>"], special_tokens=True)
    ids = tokenizer.convert_tokens_to_ids
    codec = make(tokenizer, stop_ids=ids(["#"]))
    tokens = ["<bos>", "▁a", "▁", ".", "<EOU>", "#", "<end>", "<eos>", "<pad>"]
    assert codec.decode(ids(tokens)) == " a .<EOU>"


def test_tokenize_aligns_groups_and_counts_cuts_across_batches():
    codec = make(tiny.tokenizer(), max_prompt_tokens=2, max_completion_tokens=2)
    examples = [
        Example("the long film", [Completion("good"), Completion("not good")]),
        Example("the plot"),
        Example("a", [Completion("")]),
    ] * 400
    tokenized = tokenize(codec, examples)
    assert tokenized.groups == [codec.group(example) for example in examples[:3]] * 400
    assert (tokenized.cut_prompts, tokenized.cut_completions) == (400, 400)
    assert codec.lengths(examples[:3]) == ([3, 2, 1], [2, 3, 1])
    assert tokenize(codec, []).groups == []


def test_a_tokenizer_without_eos_borrows_the_models_or_is_refused():
    tokenizer = tiny.tokenizer()
    tokenizer.eos_token = None
    assert make(tokenizer, stop_ids=[4]).completion_ids(Example("a"), "good") == [3, 4]
    with pytest.raises(UserError, match="no end-of-text token"):
        make(tokenizer)


def test_importing_needs_no_torch():
    code = "import sys, upweight.data.tokenizing.codec; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
def test_bos_appears_once_under_the_users_chat_template(start):
    prompt, _ = spell(make(pieces("<bos> $A"), chat_template=start + CHAT), ASK, "yo")
    assert prompt.startswith("<bos>") and prompt.count("<bos>") == 1
