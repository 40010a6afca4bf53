"""Every measure that `train`, `evaluate` and `compare` know: a model and a split in, values out.

A function registered here is reported, compared and offered to --select with no other change.
"""

import logging
import math
import warnings
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from operator import methodcaller
from statistics import fmean, pstdev
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from upweight.data.reading.episodes import COLUMN
from upweight.data.records import Example, Place
from upweight.errors import UserError
from upweight.evaluation import words
from upweight.evaluation.agreement import RatedPairs
from upweight.evaluation.intervals import Interval
from upweight.evaluation.records import Output, Statistic, component_names, prompt_means
from upweight.evaluation.skills import right_answers
from upweight.rewards.matching import chosen_letter, squad_token_f1

if TYPE_CHECKING:  # It imports torch, which planning and `compare` do without.
    from upweight.models.policy import Policy

Need = Literal["answers", "policy", "method", "ratings", "kept", "gold", "knowledge"]
"""A field of `Subject`, or the data's own answers, or a --knowledge-column."""

_FIT = "lower fits the logged answers better; not a reward"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Measured:
    """What a measure found, by the name of each metric. Empty if it had nothing to measure."""

    metrics: dict[str, float] = field(default_factory=dict)
    intervals: dict[str, Interval | None] = field(default_factory=dict)
    by_prompt: dict[str, dict[str, float]] = field(default_factory=dict)
    """The values behind each metric that is a mean over prompts, by a key of the prompt."""

    def __or__(self, other: "Measured") -> "Measured":
        return Measured(**{part: own | vars(other)[part] for part, own in vars(self).items()})


@dataclass(frozen=True)
class Subject:
    """A model on one split. A measure is taken if the parts that it needs are given."""

    answers: Sequence[Output] = ()
    """What the model wrote for the split's prompts, with any rewards."""
    policy: "Policy | None" = None
    examples: Sequence[Example] = ()
    method: Measured = field(default_factory=Measured)
    """The training method's own loss on the split, from its loader."""
    ratings: RatedPairs | None = None
    log_ratios: Callable[[], Mapping[Place, float]] = dict
    """Computes how much likelier than at the start the model finds each answer in `ratings`."""
    kept: Sequence[Output] = ()
    """Its answers to --keep's prompts. The gold is the old answer, on which the KL is taken."""

    @property
    def with_gold(self) -> list[Output]:
        return [one for one in self.answers if one.gold]


class Metric(NamedTuple):
    """How one number is shown, and whether it can choose the best model."""

    label: str
    meaning: str = ""
    best: Literal["high", "low"] | None = None
    """None for one that --select does not take."""
    is_share: bool = False


class Measure(NamedTuple):
    """One computation, which gives one or more metrics."""

    take: Callable[[Subject], Measured]
    needs: Set[Need]
    metrics: Mapping[str, Metric]
    is_optional: bool
    """Whether it is taken only if --metrics names its function."""


MEASURES: dict[str, Measure] = {}
"""In the order in which reports list their metrics."""


def register(*needs: Need, optional: bool = False, **metrics: Metric) -> Callable[..., None]:
    """Add a measure, which is taken wherever its `needs` are met. `metrics` are what it gives.

    It needs one of five parts of a `Subject`, because the verdict has them at different times:

    - `answers`: also in validation, if there is a --reward or --metrics.
    - `method`: also in every validation.
    - `policy`, and in `train` `ratings`: in validation only if the measure selects.
    - `kept`: never in validation.

    It may add `gold` or `knowledge`. If a `policy` or `method` measure gives values by prompt,
    summary.json gets their paired change as NAME_change. An `optional` measure is taken only if
    --metrics names its function, so add that name to `TextMetric` in settings/decoding.py.
    """

    def add(take: Callable[[Subject], Measured]) -> None:
        MEASURES[take.__name__] = Measure(take, set(needs), metrics, optional)

    return add


def possible(given: Mapping[Need, object], asked: Sequence[str]) -> list[Measure]:
    """The measures whose needs are all true in `given`. `asked` is --metrics."""
    usual = [name for name, one in MEASURES.items() if not one.is_optional]
    wanted = (MEASURES[name] for name in (*usual, *asked))
    return [one for one in wanted if all(map(given.get, one.needs))]


def measure(subject: Subject, asked: Sequence[str] = (), only: str | None = None) -> Measured:
    """Take every measure that the subject allows, or the one that gives the metric `only`."""
    given: dict[Any, object] = vars(subject) | {
        "gold": subject.with_gold or any(one.completions for one in subject.examples),
        "knowledge": any(one.knowledge is not None for one in subject.answers),
    }
    found = Measured()
    for one in possible(given, asked):
        if only is None or only in one.metrics:
            found |= one.take(subject)
    return found


def answer_metrics(answers: Sequence[Output], asked: Sequence[str] = ()) -> dict[str, float]:
    return measure(Subject(answers), asked).metrics


def known_metrics() -> dict[str, Metric]:
    return {name: metric for one in MEASURES.values() for name, metric in one.metrics.items()}


def require_metrics(names: Sequence[str]) -> None:
    """Fail now, not after the answers are generated, if a metric cannot be computed."""
    optional = [name for name, one in MEASURES.items() if one.is_optional]
    if unknown := [name for name in names if name not in optional]:
        raise UserError(f"Unknown metric {unknown[0]!r}. Choose from {', '.join(optional)}.")
    if "meteor" in names:
        load_wordnet()


def means(answers: Sequence[Output], statistics: Mapping[str, Statistic]) -> Measured:
    """Each statistic's mean within a prompt, and then over the prompts that have a value."""
    by_prompt = {name: own for name, of in statistics.items() if (own := prompt_means(answers, of))}
    return Measured({name: fmean(own.values()) for name, own in by_prompt.items()}, {}, by_prompt)


@register(
    "answers",
    reward=Metric("Reward", "mean over prompts; higher is better", "high"),
    failed=Metric("Unscored", "answers on which the reward failed", is_share=True),
)
def rewards(subject: Subject) -> Measured:
    answers, names = subject.answers, component_names(subject.answers)
    parts = {f"reward/{name}": methodcaller("score", name) for name in names}
    found = means(answers, {"reward": Output.score, **parts})
    if names or any(one.reward is not None for one in answers):
        found.metrics["failed"] = fmean(one.is_unscored for one in answers)
    return found


@register(
    "answers",
    optional=True,
    num_fail=Metric("Unreadable", "answers without exactly one 'The answer is (X)'", "low"),
)
def num_fail(subject: Subject) -> Measured:
    return Measured({"num_fail": sum(not chosen_letter(o.completion) for o in subject.answers)})


@register(
    "ratings",
    agreement=Metric("Agreement", "with held-out ratings, length aside; chance: 50%", "high", True),
)
def agreement(subject: Subject) -> Measured:
    assert subject.ratings
    found = subject.ratings.agreement(subject.log_ratios())
    return Measured({"agreement": found.mean}, {"agreement": found})


@register(
    "ratings",
    longer_wins=Metric("Longer answer wins", "if far from 50%, raters mind length", is_share=True),
)
def longer_wins(subject: Subject) -> Measured:
    assert subject.ratings
    return Measured({"longer_wins": subject.ratings.longer_wins()})


@register(
    "method",
    accuracy=Metric("Accuracy", "pairs ranked as the data ranks them; 50% is chance", "high", True),
    weighted_nll=Metric("Weighted loss", _FIT, "low"),
    regression_loss=Metric("Regression loss", _FIT, "low"),
    loss=Metric("Loss", "what training lowers; not a reward", "low"),
    preference_loss=Metric("Preference loss", "lower fits the ratings better; not a reward", "low"),
    reward_loss=Metric("Reward model's loss", "lower fits the ratings better", "low"),
    teacher_kl=Metric("KL to the teacher", "per token; 0 if the two write alike", "low"),
)
def method_loss(subject: Subject) -> Measured:
    return subject.method


@register(
    "policy",
    "gold",
    perplexity=Metric("Perplexity", "lower finds the data's own answers less surprising", "low"),
)
def perplexity(subject: Subject) -> Measured:
    """exp of the mean, over the data's good answers, of their mean token NLL."""
    import torch

    from upweight.data.tokenizing.codec import tokenize
    from upweight.data.tokenizing.template import TemplateRefusal

    policy, examples = subject.policy, subject.examples
    assert policy
    gold = [replace(e, completions=[c for c in e.completions if c.is_good]) for e in examples]
    try:
        rows = [row for group in tokenize(policy.codec, gold).groups for row in group.split()]
    except TemplateRefusal as error:  # The run may never train on these answers, so it goes on.
        log.warning("Perplexity is not measured. %s", error)
        return Measured()
    with torch.no_grad():
        scored = zip(policy.host_logprobs(rows), (sum(row.loss_mask) for row in rows), strict=True)
    nlls = [-logprobs.sum().item() / tokens for logprobs, tokens in scored if tokens]
    return Measured({"perplexity": math.exp(min(fmean(nlls), 700))} if nlls else {})


@register(
    "policy",
    skills=Metric("General skills", "everyday questions that it answers rightly", is_share=True),
)
def skills(subject: Subject) -> Measured:
    assert subject.policy
    if not (right := right_answers(subject.policy, subject.examples)):
        return Measured()
    return Measured({"skills": fmean(right.values())}, by_prompt={"skills": right})


@register(
    "kept",
    keep_kl=Metric("Drift on --keep", "KL per token from the starting model; 0 is none"),
    keep_overlap=Metric("Same words on --keep", "word F1 with the old answers", is_share=True),
)
def drift(subject: Subject) -> Measured:
    kept = subject.kept
    kl = sum(one.kl or 0 for one in kept) / sum(one.tokens or 1 for one in kept)
    overlap = fmean(squad_token_f1(one.completion, one.gold[0]) for one in kept)
    return Measured({"keep_kl": kl, "keep_overlap": overlap})


@register(
    "answers",
    turns=Metric("Turns", "the model's, per episode"),
    calls=Metric("Tool calls", "per episode"),
    failed_calls=Metric("Failed calls", "per episode"),
)
def episode_counts(subject: Subject) -> Measured:
    def count(name: str) -> Statistic:
        return lambda one: one.episode[COLUMN][name] if one.episode else None

    episodes = [one for one in subject.answers if one.episode]
    return means(episodes, {name: count(name) for name in ("turns", "calls", "failed_calls")})


@register(
    "answers",
    length=Metric("Length", "words per answer", "high"),
    tokens=Metric("Tokens", "per answer", "high"),
    stop_rate=Metric("Finished answers", "the rest are cut off at the token limit", "high", True),
    kl=Metric("KL", "how far the model has moved; 0 is not at all"),
    repetition=Metric("Repetition", "word pairs that an answer repeats, as in loops", "low", True),
    distinct_1=Metric("Distinct words", "their share of all; low if answers are alike", "high"),
    distinct_2=Metric("Distinct word pairs", "their share of all", "high"),
    distinct_3=Metric("Distinct word triples", "their share of all", "high"),
)
def text_statistics(subject: Subject) -> Measured:
    statistics: dict[str, Statistic] = {
        "length": lambda one: one.words,
        "tokens": lambda one: one.tokens,
        "stop_rate": lambda one: one.stopped,
        "kl": lambda one: one.kl,
        "repetition": lambda one: words.repetition(one.completion),
    }
    texts = [one.completion for one in subject.answers]
    distinct = {f"distinct_{n}": share for n in (1, 2, 3) if (share := words.distinct(texts, n))}
    return means(subject.answers, statistics) | Measured(distinct)


@register("answers", "gold", optional=True, bleu=Metric("BLEU", "out of 100", "high"))
def bleu(subject: Subject) -> Measured:
    from sacrebleu.metrics import BLEU

    # One stream per gold position, with None where an answer has fewer gold ones.
    streams: list[Any] = list(zip_longest(*(one.gold for one in subject.with_gold)))
    metric = BLEU(force=True)  # force: no complaint about text that looks tokenized
    texts = [one.completion for one in subject.with_gold]
    return Measured({"bleu": metric.corpus_score(texts, streams).score})


@register(
    "answers",
    "gold",
    optional=True,
    bleu_1=Metric("BLEU-1", "mean over answers", "high"),
    bleu_4=Metric("BLEU-4", "mean over answers", "high"),
)
def sentence_bleu(subject: Subject) -> Measured:
    """The mean of each answer's own unsmoothed BLEU, as ScienceQA measures rationales."""
    from nltk.translate.bleu_score import sentence_bleu as score

    def split(text: str) -> list[str]:
        return text.replace(".", " ").split()

    pairs = [([*map(split, one.gold)], split(one.completion)) for one in subject.with_gold]
    with warnings.catch_warnings(action="ignore"):  # One for each answer that shares no 4-gram.
        found = {f"bleu_{n}": fmean(score(*pair, [1 / n] * n) for pair in pairs) for n in (1, 4)}
    return Measured({name: round(mean, 12) for name, mean in found.items()})  # nltk's 0 is 1e-78.


@register(
    "answers",
    "gold",
    optional=True,
    rouge_1=Metric("ROUGE-1", "F-measure", "high"),
    rouge_2=Metric("ROUGE-2", "F-measure", "high"),
    rouge_l=Metric("ROUGE-L", "F-measure", "high"),
)
def rouge(subject: Subject) -> Measured:
    from rouge_score.rouge_scorer import RougeScorer
    from rouge_score.tokenizers import DefaultTokenizer

    kinds = {"rouge_1": "rouge1", "rouge_2": "rouge2", "rouge_l": "rougeL"}
    # Without an explicit tokenizer, the scorer writes a line to the root logger.
    scorer = RougeScorer([*kinds.values()], tokenizer=DefaultTokenizer())
    scores = [scorer.score_multi(one.gold, one.completion) for one in subject.with_gold]
    return Measured({name: fmean(s[kind].fmeasure for s in scores) for name, kind in kinds.items()})


@register("answers", "gold", optional=True, meteor=Metric("METEOR", best="high"))
def meteor(subject: Subject) -> Measured:
    from nltk.tokenize import wordpunct_tokenize as split
    from nltk.translate.meteor_score import meteor_score

    wordnet = load_wordnet()
    pairs = ((map(split, one.gold), split(one.completion)) for one in subject.with_gold)
    return Measured({"meteor": fmean(meteor_score(*pair, wordnet=wordnet) for pair in pairs)})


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


@register(
    "answers",
    "knowledge",
    coverage=Metric("Coverage", "share of words copied from the source", "high"),
    coverage_std=Metric("Coverage, spread", "standard deviation"),
    density=Metric("Density", "length of the copied runs", "high"),
    density_std=Metric("Density, spread", "standard deviation"),
)
def extractiveness(subject: Subject) -> Measured:
    grounded = [(o.completion, o.knowledge) for o in subject.answers if o.knowledge is not None]
    columns = zip(*(words.extractiveness(*pair) for pair in grounded), strict=True)
    metrics: dict[str, float] = {}
    for name, values in zip(("coverage", "density"), columns, strict=True):
        metrics |= {name: fmean(values), f"{name}_std": pstdev(values)}
    return Measured(metrics)
