"""Overlap with gold answers, each metric from its standard library and on that library's scale."""

import warnings
from collections.abc import Sequence
from itertools import zip_longest
from statistics import fmean
from typing import Any

from upweight.errors import UserError
from upweight.evaluation.records import Output

ROUGE_NAMES = {"rouge1": "rouge_1", "rouge2": "rouge_2", "rougeL": "rouge_l"}
BLEU_WEIGHTS = {"bleu_1": (1.0,), "bleu_4": (0.25,) * 4}


def bleu(outputs: Sequence[Output]) -> dict[str, float]:
    from sacrebleu.metrics import BLEU

    # One stream per gold position, with None where an output has fewer gold answers.
    streams: list[Any] = list(zip_longest(*(output.gold for output in outputs)))
    metric = BLEU(force=True)  # force: no complaint about text that looks tokenized
    return {"bleu": metric.corpus_score([output.completion for output in outputs], streams).score}


def sentence_bleu(outputs: Sequence[Output]) -> dict[str, float]:
    """The mean of each answer's own unsmoothed BLEU, as ScienceQA measures rationales."""
    from nltk.translate.bleu_score import sentence_bleu as score

    def words(text: str) -> list[str]:
        return text.replace(".", " ").split()

    pairs = [(list(map(words, output.gold)), words(output.completion)) for output in outputs]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # One for each answer that shares no four words.
        means = {
            name: fmean(score(golds, given, weights) for golds, given in pairs)
            for name, weights in BLEU_WEIGHTS.items()
        }
    return {name: round(mean, 12) for name, mean in means.items()}  # nltk's zero is 1e-78.


def rouge(outputs: Sequence[Output]) -> dict[str, float]:
    from rouge_score.rouge_scorer import RougeScorer
    from rouge_score.tokenizers import DefaultTokenizer

    # Left to pick this tokenizer itself, the scorer says so through the root logger.
    scorer = RougeScorer(list(ROUGE_NAMES), tokenizer=DefaultTokenizer())
    scores = [scorer.score_multi(output.gold, output.completion) for output in outputs]
    return {
        name: fmean(score[kind].fmeasure for score in scores) for kind, name in ROUGE_NAMES.items()
    }


def meteor(outputs: Sequence[Output]) -> dict[str, float]:
    from nltk.tokenize import wordpunct_tokenize as split
    from nltk.translate.meteor_score import meteor_score

    wordnet = load_wordnet()
    scores = (
        meteor_score(map(split, output.gold), split(output.completion), wordnet=wordnet)
        for output in outputs
    )
    return {"meteor": fmean(scores)}


def load_wordnet() -> Any:
    from nltk.corpus import wordnet

    try:
        wordnet.ensure_loaded()
    except LookupError as error:
        raise UserError(
            "METEOR needs the WordNet dictionary, which nltk did not find. Get it with "
            "`python -m nltk.downloader wordnet`, point NLTK_DATA at a folder that holds "
            "corpora/wordnet, or leave meteor out of --metrics."
        ) from error
    return wordnet
