"""`evaluate`: measure a model, beside the one that it started from."""

import logging
from contextlib import nullcontext
from pathlib import Path

from upweight.cache import Cache
from upweight.data.reading import has_split, read_dataset
from upweight.data.records import Example
from upweight.data.splits import hold_out
from upweight.evaluation.metrics import require_metrics
from upweight.evaluation.results import conclude
from upweight.files import atomic, require_unused
from upweight.models.answers import decoding_for
from upweight.models.loading import build_beside, build_policy
from upweight.models.source import Source
from upweight.pipelines.announce import announce
from upweight.pipelines.examiner import Examiner, perplexity, require_knowledge
from upweight.pipelines.splits import held_out_split
from upweight.rewards.catalog import check_rewards
from upweight.rewards.total import load_rewards
from upweight.run import Run
from upweight.settings.commands import EvaluateSettings
from upweight.settings.recipes import load_recipe

log = logging.getLogger(__name__)


def evaluate(settings: EvaluateSettings) -> Run:
    run = Run(Path(settings.out).expanduser())
    require_unused(run.path)
    check_rewards(settings.reward)
    require_metrics(settings.metrics)
    dataset = read_dataset(settings.data, settings, held_out_split(settings.data))
    log.info("Read %s.", dataset.describe())
    examples = dataset.examples
    if settings.eval_prompts:
        examples = hold_out(examples, settings.eval_prompts, settings.seed)[1]
    require_knowledge(settings.knowledge_column, examples)

    source = Source.find(settings)
    cache = Cache(Path(settings.cache_dir).expanduser() if settings.cache_dir else None)
    corpus = _corpus(settings, dataset.examples)
    rewards = load_rewards(settings.reward, corpus=corpus, cache=cache, device=settings.device)
    policy = build_policy(source, settings, settings)
    beside = _reference_settings(settings)
    reference = build_beside(policy, beside) if beside else None
    decoding = decoding_for(policy, settings, settings.sampling_temperature, settings.samples)
    examiner = Examiner(settings, decoding, rewards, cache)

    results = conclude(
        before=examiner.outputs(reference, examples) if reference else (),
        after=examiner.outputs(policy, examples, reference and (lambda: nullcontext(reference))),
        gold=examiner.gold(examples),
        before_figures=reference and perplexity(reference, examples),
        after_figures=perplexity(policy, examples),
        report_only=[name for name in rewards.names if name not in rewards.trained],
        text_metrics=settings.metrics,
        model=settings.model,
        notes=[f"Before is {beside.model}."] if beside else [],
        **examiner.description(),
    )
    with atomic(run.path.resolve()) as folder:
        results.save(folder)
        require_unused(run.path)
    announce(results.summary)
    log.info("Report: %s", run.report)
    return run


def _reference_settings(settings: EvaluateSettings) -> EvaluateSettings | None:
    if settings.reference == "none":
        return None
    if settings.reference:
        return settings.model_copy(update={"model": settings.reference, "base_model": None})
    config = Run(Path(settings.model).expanduser()).config
    if not config.is_file():
        return None
    began = load_recipe(config)
    return settings.model_copy(update={k: began[k] for k in ("model", "base_model", "tokenizer")})


def _corpus(settings: EvaluateSettings, evaluated: list[Example]) -> list[str]:
    """What tfidf is fitted on: the training answers where they can be found."""
    if not any(spec.kind == "tfidf" and not spec.corpus for spec in settings.reward):
        return []
    examples = evaluated
    if has_split(settings.data, "train"):
        examples = read_dataset(settings.data, settings).examples
    return [one.text for example in examples for one in example.completions]
