import math
from types import SimpleNamespace

import nltk.corpus
import pytest
import sacrebleu
from pytest import approx

from upweight.errors import UserError
from upweight.evaluation import measures
from upweight.evaluation.measures import answer_metrics, require_metrics
from upweight.evaluation.records import Output
from upweight.evaluation.words import extractiveness


def test_word_statistics_are_corpus_wide_and_ignore_case():
    metrics = answer_metrics([Output("p", "A b a B"), Output("q", "a  b\nc")])
    assert metrics == approx(
        {
            "length": 3.5,
            "distinct_1": 3 / 7,
            "distinct_2": 3 / 5,  # ab ba ab | ab bc
            "distinct_3": 1.0,
            "repetition": (1 / 3 + 0) / 2,
        }
    )


def test_what_cannot_be_measured_is_left_out():
    assert answer_metrics([]) == {}
    assert answer_metrics([Output("p", "")], ["bleu", "rouge"]) == {"length": 0, "repetition": 0}


def test_failed_rewards_are_counted_and_never_zero():
    rewards = [("p", 0.2), ("p", 0.4), ("q", 0.9), ("q", None), ("r", math.nan)]
    metrics = answer_metrics([Output(p, "x", r, {"a": r, "b": None}) for p, r in rewards])
    assert metrics["reward"] == metrics["reward/a"] == approx((0.3 + 0.9) / 2)
    assert metrics["failed"] == approx(2 / 5)
    assert "reward/b" not in metrics


def test_token_metrics():
    metrics = answer_metrics(
        [
            Output("p", "x", tokens=2, stopped=True, kl=1),
            Output("q", "y", tokens=5, stopped=False, kl=-0.5),
        ]
    )
    assert (metrics["tokens"], metrics["stop_rate"], metrics["kl"]) == (3.5, 0.5, 0.25)


@pytest.mark.parametrize(
    ("text", "source", "expected"),
    [
        ("c x a", "a b c", (2 / 3, 2 / 3)),  # single words count
        ("a b c x", "a b z a b c", (3 / 4, 9 / 4)),  # a run one word longer wins
        ("a a b", "a a a b", (1, 3)),  # the longest run starts inside a shorter one
        ("", "a", (0, 0)),
        ("a", "", (0, 0)),
    ],
)
def test_coverage_and_density(text, source, expected):
    assert extractiveness(text, source) == approx(expected)


def test_coverage_and_density_spread():
    metrics = answer_metrics([Output("p", "a b", knowledge="a b"), Output("q", "x", knowledge="a")])
    names = ["coverage", "coverage_std", "density", "density_std"]
    assert [metrics[name] for name in names] == [0.5, 0.5, 1, 1]


def test_bleu_is_sacrebleus_with_uneven_gold_counts():
    texts = ["the cat sat on the mat.", "a dog ran in the park"]
    outputs = [
        Output("p", texts[0], gold=["a cat is there", "the cat sat on a mat."]),
        Output("q", texts[1], gold=["a dog ran in a big green park"]),
        Output("r", "has no gold"),
    ]
    streams = [[outputs[0].gold[0], outputs[1].gold[0]], [outputs[0].gold[1], None]]
    expected = sacrebleu.corpus_bleu(texts, streams).score
    assert 0 < expected < 100
    assert answer_metrics(outputs, ["bleu"])["bleu"] == approx(expected)


def test_rouge_takes_the_best_gold_answer():
    metrics = answer_metrics([Output("p", "a b d c", gold=["x y", "a b c d"])], ["rouge"])
    assert [metrics[f"rouge_{n}"] for n in "12l"] == approx([1, 1 / 3, 3 / 4])


def test_meteor_averages_every_answer(monkeypatch):
    monkeypatch.setattr(measures, "load_wordnet", lambda: SimpleNamespace(synsets=lambda word: []))
    hit = Output("p", "one two", gold=["one two"])  # one chunk of two: 1 - 0.5 * (1/2)^3
    misses = [Output(str(i), "red", gold=["blue"]) for i in range(99)]
    assert answer_metrics([hit, *misses], ["meteor"])["meteor"] == approx(0.9375 / 100)


def test_meteor_matches_synonyms():
    try:
        require_metrics(["meteor"])
    except UserError:
        pytest.skip("WordNet is not installed")
    assert (
        answer_metrics([Output("p", "red car", gold=["red auto"])], ["meteor"])["meteor"] == 0.9375
    )


def test_missing_wordnet_says_how_to_get_it(monkeypatch):
    absent = nltk.corpus.LazyCorpusLoader("absent", nltk.corpus.WordNetCorpusReader, None)
    monkeypatch.setitem(vars(nltk.corpus), "wordnet", absent)
    require_metrics(["bleu", "rouge"])
    with pytest.raises(UserError, match=r"nltk\.downloader wordnet"):
        require_metrics(["meteor"])


def test_unknown_metric():
    with pytest.raises(UserError, match="bleu, rouge, meteor"):
        require_metrics(["blue"])
