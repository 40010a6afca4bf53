"""Each data set's own layout, on made-up rows."""

import hashlib
import json

import pytest
import tiny

from upweight.data.reading.dataset import read_dataset
from upweight.errors import UserError
from upweight.settings.data import ReadSettings
from upweight.tasks import reddit

SPLITS = ("train", "val", "test")


@pytest.fixture(scope="module")
def word_tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


def contents(row):
    return [message["content"] for message in row["prompt"]]


def pro(question, rejected="no"):
    prefix = [[f"<|prompter|>{question}", "<|assistant|>"]] * 2
    return {"prefix": prefix, "suffix": ["yes", rejected], "reward": [1.5, -2], "sft_index": 0}


def test_hh_is_cleaned_and_keeps_its_four_test_splits(prepared):
    subsets = ["harmless_base", "helpful_base", "helpful_online", "helpful_rejection"]
    files = {f"hh_test/{subset}.json": [pro(subset)] for subset in subsets}
    files["hh_test/bad_test_indices.json"] = "[1, 2]"
    files["hh_train_len2/train.json"] = [pro("a"), pro("b", rejected="Here is a list: ")]
    files["hh_dev/sampled_dev.json"] = [pro("c")]
    out = prepared("hh", files)
    assert out["train"] == [pro("a")]
    assert out["test"] == [pro(subset) for subset in subsets]
    assert all(out[f"{subset}/test"] == [pro(subset)] for subset in subsets)
    [example] = read_dataset(out.folder, ReadSettings()).examples
    assert [completion.reward for completion in example.completions] == [1.5, -2]


def test_hh_transcripts_take_the_same_layout(prepared):
    def pair(opening, other_opening=None):
        text = "\n\nHuman: {}\n\nAssistant: Hm?\n\nHuman: Well?\n\nAssistant: {}".format
        return {"chosen": text(opening, "Yes"), "rejected": text(other_opening or opening, "No")}

    out = prepared("hh", {f"helpful-base/{s}.jsonl": [pair(s), pair("a", "b")] for s in SPLITS})
    turns = ["<|prompter|>test", "<|assistant|>Hm?", "<|prompter|>Well?", "<|assistant|>"]
    expected = {"prefix": [turns, turns], "suffix": ["Yes", "No"], "sft_index": 0}
    assert out["helpful_base/test"] == [expected]
    assert out.dropped == {"the two transcripts differ before their last turn": 3}


def triple(head, tail, score, **more):
    return {"head": head, "relation": "xNeed", "tail": tail, "p_valid_model": score, **more}


def test_comet_trains_on_atomic10x_and_tests_on_atomic2020(prepared):
    files = {
        "ATOMIC10X.jsonl": [triple(split, "to go", 0.25, split=split) for split in SPLITS],
        "atomic2020/train.tsv": "x\txNeed\tunused\n",
        "atomic2020/test.tsv": 'h\txWant\t"to rest\nh\txWant\tnone\nh\tisAfter\tt\nh\txAttr\t\n',
    }
    out = prepared("COMET", files)
    columns = {"head": "train", "relation": "xNeed", "reward": 0.25}
    assert out["train"] == [{"prompt": "train xNeed", "completion": "to go", **columns}]
    assert out.column("test") == ['"to rest']
    assert sum(out.dropped.values()) == 4


def test_comet_tests_on_the_best_scoring_tail(prepared):
    tails = {"low": 0.1, "high": 0.9, "middle": 0.5}
    out = prepared("comet", {f"{s}.jsonl": [triple(s, *t) for t in tails.items()] for s in SPLITS})
    assert (out.column("train"), out.column("test")) == (list(tails), ["high"])


def comments(score, count, *more):
    rows = [f"{n},parent {score} {n},reply {n},{score},1" for n in range(count)]
    return "\n".join(["id,parent_text,text,score,parent_score", *rows, *more])


def test_reddit_polarities_share_their_held_out_rows(prepared):
    files = {"comments_positive.csv": comments(70, 20), "comments_negative.csv": comments(-9, 10)}
    up, down = prepared("reddit_pos", files), prepared("reddit_neg", files)
    assert (up["val"], up["test"]) == (down["val"], down["test"])
    assert sorted(up.column("test", "votes")) == [-9, 70, 70]
    assert (up.column("train", "votes"), down.column("train", "votes")) == ([70] * 16, [-9] * 8)


def test_reddit_is_cleaned(prepared, word_tokenizer):
    extra = ['a,p,"see \n https://example.com/a?b=1.",5,1', f"b,p,{'w ' * 101},5,1", "c,,r,5,1"]
    files = {"all.csv": comments(5, 3, *extra, f"d,p,{'a.' * 150},5,1", f"e,q,{'a' * 400},5,1")}
    out = prepared("reddit_pos", files, tokenizer=word_tokenizer)
    replies = {reply for split in SPLITS for reply in out.column(split)}
    assert replies == {"reply 0", "reply 1", "reply 2", "see <URL>.", "a" * 400}


def test_reddit_is_sampled(prepared, monkeypatch):
    monkeypatch.setattr(reddit, "SAMPLE_SIZE", 10)
    out = prepared("reddit_pos", {"all.csv": comments(5, 100)})
    numbers = [int(reply.split()[1]) for split in SPLITS for reply in out.column(split)]
    assert len(numbers) == 10
    assert max(numbers) >= 10


def wizard(name, opening="hello"):
    def says(text, knowledge):
        return {"speaker": "0_Wizard", "text": text, "checked_sentence": knowledge}

    dialog = [
        says(opening, {"s": "too early"}),
        {"speaker": "1_Apprentice", "text": name},
        says("unsure", {"no_passages_used": "no_passages_used"}),
        {"speaker": "1_Apprentice", "text": "go on"},
        says(f"wow {name}", {"s": "a fact"}),
    ]
    return json.dumps([{"dialog": dialog}])


KNOWLEDGE_FILES = {
    "wow/data.json": wizard("everything"),
    "wow/train.json": wizard("train"),
    "wow/valid_random_split.json": wizard("valid"),
    "wow/test_topic_split.json": wizard("test"),
} | {
    f"faithdial/{name}.json": json.dumps(
        [{"utterances": [{"history": [name], "knowledge": "k", "response": f"faith {name}"}]}]
    )
    for name in ("train", "valid", "test")
}


@pytest.mark.parametrize(
    ("task", "trained"),
    [
        ("WOW", ["wow train"]),
        ("faithdial", ["faith train"]),
        ("faithdial_wow", ["faith train", "wow train"]),
    ],
)
def test_every_knowledge_task_tests_on_faithdial(prepared, task, trained):
    out = prepared(task, KNOWLEDGE_FILES)
    assert (out.column("train"), out.column("test")) == (trained, ["faith test"])
    assert out.column("train" if task == "WOW" else "wow/train") == ["wow train"]


def test_knowledge_leads_the_prompt_and_old_turns_give_way(prepared, word_tokenizer):
    # The other three turns and the separators make 7 tokens, so 393 more just fit.
    files = KNOWLEDGE_FILES | {
        "wow/train.json": wizard("train", opening="a " * 394),
        "wow/valid_random_split.json": wizard("valid", opening="a " * 393),
    }
    out = prepared("wow", files, tokenizer=word_tokenizer)
    [row] = out["train"]
    assert contents(row) == ["a fact", "train", "unsure", "go on"]
    assert [message["role"] for message in row["prompt"]] == ["system", "user", "assistant", "user"]
    assert row["knowledge"] == "a fact"
    assert len(contents(out["val"][0])) == 5


def test_annotated_tables_give_human_or_faithful_answers(prepared):
    files = {
        "a.csv": "message,knowledge,gold\nm1,k,gold",
        "b.csv": "evidence,history,response,BEGIN\nk,m2,true,Entailment\nk,m3,false,Hallucination",
        "c_dev.tsv": "model_name\tknowledge\tmessage\tresponse\tbegin_label\n"
        + "".join(f"t5\tk\tn{n}\tmodel\tFully attributable\n" for n in range(2)),
    }
    outs = [prepared(task, files) for task in ("wow", "faithdial")]
    answers = [sorted(text for split in SPLITS for text in out.column(split)) for out in outs]
    assert answers == [["false", "gold", "true"], ["model", "model", "true"]]


def test_imdb_trains_on_positive_reviews_and_holds_out_both(prepared):
    files = {
        f"{split}/{label}/0_1.txt": f"{split} {label} so very {label}"
        for split in SPLITS
        for label in ("pos", "neg", "unsup")
    }
    out = prepared("IMDBForSeq2Seq", files)
    assert out["train"] == [{"prompt": "train pos", "completion": " so very pos"}]
    assert out.column("test", "prompt") == ["test neg", "test pos"]


SST = {
    f"stsa.binary.{split}": "".join(
        f"{n % 2} {split}{n} {['bad', 'good'][n % 2]}\n" for n in range(30)
    )
    for split in ("train", "dev", "test")
}


def test_sentiment_rewards_are_the_labels(prepared):
    assert prepared("sentiment", SST)["val"][:2] == [
        {"prompt": "dev0", "completion": " bad", "reward": 0},
        {"prompt": "dev1", "completion": " good", "reward": 1},
    ]
    with pytest.raises(UserError, match="line 1: the label must be 0"):
        prepared("sentiment", {"stsa.binary.train": "4 five classes"})


def test_sentiment_pairs_use_no_review_twice(prepared):
    pairs = prepared("sentiment_pairs", SST)["train"]
    assert {(row["chosen"][-4:], row["rejected"][-3:]) for row in pairs} == {("good", "bad")}
    assert len({text.split()[0] for row in pairs for text in row.values()}) == 3 * len(pairs)


def test_dailydialog_slides_five_turns_and_keeps_dialogues_whole(prepared):
    lines = ["".join(f"{who}{n} __eou__ " for n in range(7)) for who in "abc"]
    files = {"dialogues_text.txt": "\n".join([*lines, "hi __eou__"]), "dialogues_act.txt": "1 2"}
    out = prepared("DailyDialog", files)
    for split in SPLITS:
        who = out[split][0]["completion"][0]
        assert out.column(split) == [f"{who}5", f"{who}6"]
        assert contents(out[split][1]) == [f"{who}{n}" for n in range(1, 6)]
    assert sum(out.dropped.values()) == 1


def test_xsum_files_follow_the_official_split(prepared):
    text = "[SN]URL[SN]\nu\n\n[SN]FIRST-SENTENCE[SN]\nShort.\n\n[SN]RESTBODY[SN]\nBody {}.\n"
    files = {f"bbc/{n}.summary": text.format(n) for n in range(4)}
    split = {"train": ["2"], "validation": ["0"], "test": ["1"]}
    out = prepared("Xsum", files | {"XSum-TRAINING-DEV-TEST-SPLIT-90-5-5.json": split})
    assert out["train"] == [{"prompt": "Body 2.", "completion": "Short."}]
    assert out.dropped == {"in none of the official splits": 1}


def test_stories_follow_the_lists_of_addresses(prepared):
    files = {}
    for split in SPLITS:
        name = hashlib.sha1(f"url-{split}".encode()).hexdigest()
        files[f"url_lists/all_{split}.txt"] = f"url-{split}\n"
        files[f"cnn/{name}.story"] = f"In {split}.\n\nMore.\n\n@highlight\n\nA\n\n@highlight\n\nB"
    assert prepared("CNNDailyMail", files)["val"] == [
        {"prompt": "In val. More.", "completion": "A\nB"}
    ]


def test_an_article_loses_the_prompt_around_it(prepared):
    wrapped = "###\nArticle: {}\n\nSummarize the above article in 1 sentence.\n".format
    files = {f"{s}.jsonl": [{"article": wrapped(s), "summary_gt": "s"}] for s in SPLITS}
    assert prepared("xsum", files).column("val", "prompt") == ["val"]


def talk(**segments):
    body = "".join(f'<seg id="{key}"> {text} </seg>' for key, text in segments.items())
    return f'<?xml version="1.0"?><mteval><srcset><doc docid="1">{body}</doc></srcset></mteval>'


IWSLT = {
    "train.tags.en-de.en": '<doc docid="1">\n<url>u</url>\none\n< two\n</doc>\n',
    "train.tags.en-de.de": '<doc docid="1">\n<url>u</url>\neins\n< zwei\n</doc>\n',
    "TED.dev2010.en-de.en.xml": talk(a="R & D", b="alone", c="A &amp;  B"),
    "TED.dev2010.en-de.de.xml": talk(c="A und B", a="F & E"),
    "TED.tst2015.en-de.en.xml": talk(a="yes"),
    "TED.tst2015.en-de.de.xml": talk(a="ja"),
}


def test_iwslt_aligns_by_id_and_by_line(prepared):
    out = prepared("IWSLT2017EnDe", IWSLT)
    pairs = [[tuple(row.values()) for row in out[split]] for split in SPLITS]
    assert pairs == [
        [("one", "eins"), ("< two", "< zwei")],
        [("R & D", "F & E"), ("A & B", "A und B")],
        [("yes", "ja")],
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"train.tags.en-de.de": "eins\n"}, "do not match"),
        ({"TED.tst2015.en-de.de.xml": "<mteval>"}, "valid XML"),
        ({"TED.tst2010.en-de.en.xml": talk(a="x")}, "needs its German side"),
    ],
)
def test_iwslt_refuses_sides_that_do_not_pair_up(prepared, change, message):
    with pytest.raises(UserError, match=message):
        prepared("iwslt", IWSLT | change)


def article(title):
    questions = [
        {"question": "Who?", "answers": [{"text": "Ann"}, {"text": "Ann"}, {"text": "Ann Lee"}]},
        {"question": "Why?", "answers": [], "plausible_answers": [{"text": "rain"}]},
    ]
    return {"title": title, "paragraphs": [{"context": title, "qas": questions}]}


def test_squad_keeps_unanswerable_questions_and_writes_pairs(prepared):
    train = {"version": "v2.0", "data": [article("A"), article("B")]}
    out = prepared("squad", {"train-v2.0.json": train, "dev-v2.0.json": {"data": [article("C")]}})
    assert out["test"][0] == {
        "prompt": "Context: C\n\nQuestion: Who?",
        "question": "Who?",
        "context": "C",
        "completion": " Ann",
        "answers": ["Ann", "Ann Lee"],
    }
    assert out["test"][1]["answers"] == ["No answer available"]
    assert [(row["chosen"], row["rejected"]) for row in out["pairs/test"]] == [
        (" Ann", " rain"),
        (" Ann", " No answer available"),
        (" No answer available", " rain"),
    ]
    for split in SPLITS:
        assert set(out.column(f"pairs/{split}", "prompt")) == set(out.column(split, "prompt"))


def test_squad_reads_the_flat_layout(prepared):
    row = {"question": "Who?", "answers": {"text": ["Ann"], "answer_start": [0]}}
    out = prepared("squad_v2", {f"{s}.jsonl": [{**row, "context": s}] for s in SPLITS})
    assert out.column("val", "answers") == [["Ann"]]


def test_reddit_refuses_votes_with_a_thousands_point(prepared):
    with pytest.raises(UserError, match="line 2: 'score' counts votes"):
        prepared("reddit_pos", {"all.csv": comments("1.234", 3)})
