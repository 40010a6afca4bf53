"""Where sentences end, in text and in tokens."""

import random

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from upweight.data.cells import ScoreReader
from upweight.data.records import Example, Sentence
from upweight.data.sentence_column import from_cell, to_cell
from upweight.data.sentences import sentence_spans, split_sentences
from upweight.data.tokenizing.alignment import last_tokens, sentence_lengths
from upweight.data.tokenizing.codec import TextCodec
from upweight.settings.prompts import PromptSettings

# A bar marks each place where the text is to be cut.
CUTS = [
    "It is red. |Is it? |Yes! |and so on",
    "Pi is 3.14, or .5 of 6.28. |Version 1.2.3 is at example.com/a.b?c=1 now.",
    "Dr. Lee met Mrs. Ng on Mt. Fuji. |They spoke, e.g. French, i.e. badly.",
    "St. Paul is a capital. |She lives on Elm St. |It is long.",
    "Washington, D.C., is in the U.S. |The U.S. Army left at 5 p.m. on Jan. 3.",
    "See Fig. 2 and No. 5. |He said No. |Then he left.",
    "Pears, figs, etc. are fruit. |So are plums, etc. |They grow.",
    "J. K. Rowling met John F. Kennedy. |So did I. |It was cold.",
    "Look at Sample A. |Sample B is hotter. |Take vitamin C. |Doctors agree.",
    "Look at Pair 1. |Magnets pull in Pair 2. |The answer is (B). |Done",
    "Well... maybe not... |Perhaps… |Or . . . not?! |No.",
    '"Stop!" he said. |She said "go." |(They went.) |[Twice.] |**Bold.** |End',
    "Steps:\n|1. Mix it.\n|2) Bake it\n|- one\n|* two. |Three\r\n\r\n|a. four\n|iv. five",
    "Steps: 1. Mix it. |2. Bake it. |The sum is 4. |Step 3. Eat.",
    "the film is good . |the plot is bad .",
    "It rains.\n---\n|It stops.",
    "...and so it ends",
    "今天很好。|「明天呢？」|不知道!|「はい。」と言った。",
    "هل هذا صحيح؟ |نعم. |یہ ٹھیک ہے۔ |यह सच है। |हाँ॥ |Это так. |Да",
    r"So $a \neq b$ and $\nabla f$ is in C:\new now.",
    "no n is lost. |nor here",
    "Water boils at 100 C. |Ice melts at 0 C. |Answer: B. |Magnets are 5 in. long.",
    "👍",
]


@pytest.mark.parametrize("marked", CUTS)
def test_cuts(marked):
    assert split_sentences(marked.replace("|", "")) == [part.strip() for part in marked.split("|")]


@pytest.mark.parametrize(
    ("text", "sentences"),
    [
        (" Solution: nice. Solution: B is.", ["nice.", "Solution: B is."]),
        (r"A rock.\nThe end\nnear\n\nUse it", ["A rock.", "The end", "near", "Use it"]),
        ("A rock.<unk>nThe ma<unk>na.nIt", ["A rock.", "The ma<unk>na.", "It"]),
        ("Fine. <EOU><|endoftext|>", ["Fine."]),
        ("Solution: ", []),
        (" \n", []),
    ],
)
def test_labels_and_separators_are_in_no_sentence(text, sentences):
    assert split_sentences(text) == sentences


WORDS = "a bc The Dr U.S 3.14 1 é 好 。 🙂 ؟ । . . . ! ? … ) ' - :"
PARTS = [*WORDS.split(), *"     \n"]


def random_text(draws):
    return "".join(draws.choices(PARTS, k=draws.randint(0, 40)))


def test_sentences_are_in_order_and_lose_only_whitespace():
    draws = random.Random(0)
    for _ in range(2000):
        text = random_text(draws)
        spans, sentences = sentence_spans(text), split_sentences(text)
        edges = [edge for span in spans for edge in span]
        assert edges == sorted(edges)
        assert all(one and one == one.strip() for one in sentences)
        assert "".join("".join(sentences).split()) == "".join(text.split())
        stored = tuple(Sentence(*span, draws.random()) for span in spans)
        assert from_cell(text, to_cell(text, stored), ScoreReader()) == stored


@pytest.mark.parametrize("unit", [".", ". ", " ", "a.", "Dr. ", ".)", "\n-", "A. ", "!a"])
def test_a_model_stuck_in_a_loop_does_not_stall_the_splitter(unit):
    """In quadratic time, each of these would take minutes."""
    assert len(sentence_spans(f"So {unit * 15_000}x")) <= 2


@pytest.mark.parametrize(
    "cell",
    [
        "One.",
        [0.5],
        [{"text": "One.", "reward": float("nan")}],
        [{"text": "", "reward": 1}],
        [{"text": "Two.", "reward": 1}, {"text": "One.", "reward": 1}],
    ],
)
def test_stored_sentences_that_do_not_fit_the_answer_are_refused(cell):
    with pytest.raises(ValueError, match=r"finite number|out of order"):
        from_cell("One. Two.", cell, ScoreReader())


def test_a_sentence_score_is_spelled_like_any_other():
    cell = [{"text": "One.", "reward": "0,25"}, {"text": "Two.", "reward": "yes"}]
    assert [one.reward for one in from_cell("One. Two.", cell, ScoreReader())] == [0.25, 1]


def byte_level():
    """Without a split at words, so that tokens run across sentences as well as within letters."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    alphabet, draws = pre_tokenizers.ByteLevel.alphabet(), random.Random(1)
    trainer = trainers.BpeTrainer(vocab_size=330, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([random_text(draws) for _ in range(200)], trainer)
    return backend


def byte_fallback():
    """As Llama's: a character outside the vocabulary is spelt in bytes."""
    tokens = ["▁", "▁a", ".▁", *map(chr, range(33, 127)), *(f"<0x{n:02X}>" for n in range(256))]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    backend = Tokenizer(models.BPE(vocabulary, [("▁", "a"), (".", "▁")], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    return backend


def lossy():
    """As T5's: whitespace is collapsed, and what is not ASCII is unknown."""
    pieces = ["<unk>", "▁", "▁The", "bc", *map(chr, range(33, 127))]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0))
    backend.normalizer = normalizers.NFKC()
    splits = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(splits), decoders.Metaspace()
    return backend


def codec_of(backend, limit=512):
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend(), eos_token="<eos>", pad_token="<pad>"
    )
    settings = PromptSettings(max_completion_tokens=limit)
    return TextCodec(tokenizer, settings, encoder_decoder=backend is lossy)


TOKENIZERS = pytest.mark.parametrize("backend", [byte_level, byte_fallback, lossy])


@TOKENIZERS
def test_a_sentence_ends_on_the_first_token_that_completes_it(backend):
    codec, draws, example, checked = codec_of(backend), random.Random(2), Example(""), 0
    for _ in range(80):
        # Encoded in random parts, so not as the tokenizer would, and with hidden tokens between.
        ids = []
        for _ in range(draws.randint(1, 4)):
            ids += codec.completion_ids(example, random_text(draws))[:-1]
            ids += [codec.tokenizer.pad_token_id] * draws.randint(0, 2)
        ids.append(codec.tokenizer.eos_token_id)
        text = codec.decode(ids)
        text = text[: draws.choice([None, draws.randint(0, len(text))])]  # as a stop string cuts
        ends = [end for _, end in sentence_spans(text)]
        prefixes = [codec.decode(ids[: place + 1]) for place in range(len(ids))]
        expected = [[one.startswith(text[:end]) for one in prefixes].index(True) for end in ends]
        assert last_tokens(codec.decode, ids, ends) == expected
        checked += len(ends)
    assert checked > 120


@TOKENIZERS
def test_any_ids_give_each_sentence_a_token_in_order(backend):
    codec, draws = codec_of(backend), random.Random(3)
    for _ in range(100):
        ids = draws.choices(range(len(codec.tokenizer)), k=draws.randint(1, 60))
        ends = [end for _, end in sentence_spans(codec.decode(ids))]
        places = last_tokens(codec.decode, ids, ends)
        assert len(places) == len(ends) and places == sorted(places)
        assert set(places) <= set(range(len(ids)))


def test_one_token_can_end_two_sentences_and_few_decodes_find_them():
    decoded = []

    def decode(ids):
        decoded.append(ids)
        return "".join([" word", ". No. Go", "."][token] for token in ids)

    ids = [0] * 1000 + [1] + [0] * 1000 + [2]
    ends = [end for _, end in sentence_spans(decode(ids))]
    assert last_tokens(decode, ids, ends) == [1000, 1000, 2001]
    assert len(decoded) < 30


@TOKENIZERS
@pytest.mark.parametrize("limit", [512, 12])
def test_a_logged_token_belongs_to_the_sentence_in_which_it_starts(backend, limit):
    codec, draws, example = codec_of(backend, limit), random.Random(4), Example("")
    for _ in range(150):
        text = f"bc{random_text(draws)}"
        ids, ends = codec.completion_ids(example, text), [end for _, end in sentence_spans(text)]
        lengths = sentence_lengths(codec, example, text, ids, ends)
        assert (len(lengths), sum(lengths)) == (len(ends), len(ids)) and min(lengths) >= 0
        if backend is not lossy and limit > len(ids):
            reached = [sum(lengths[: count + 1]) for count in range(len(ends) - 1)]
            exact = [place + 1 for place in last_tokens(codec.decode, ids, ends[:-1])]
            assert reached == exact, text


def test_logged_sentences_are_found_where_decoding_changes_the_text():
    codec, example, text = codec_of(lossy), Example(""), "é  ﬁ.\n\nThe bc"
    ids = codec.completion_ids(example, text)
    first, _ = sentence_lengths(codec, example, text, ids, [5, len(text)])
    assert (codec.decode(ids[:first]), codec.decode(ids[first:])) == ("<unk> fi.", "The bc")
