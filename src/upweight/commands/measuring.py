"""What a run is measured by, and the results that it ends with."""

from collections.abc import Sequence

from upweight.data.splits import HeldOut, has_ratings
from upweight.evaluation.intervals import Interval, change_interval, paired_changes
from upweight.evaluation.results import Results, conclude
from upweight.losses.records import LossFunction
from upweight.methods.config import TrainConfig
from upweight.models.reference import Reference
from upweight.planning.lengths import cut_answer_warnings
from upweight.planning.plan import Plan
from upweight.planning.splits import overlap_warnings
from upweight.planning.stored_runs import trained_before
from upweight.planning.workload import trains_on_logs
from upweight.rewards.total import Rewards
from upweight.runtime.cache import Cache
from upweight.sampling.answers import sampling_params
from upweight.sampling.episodes.runner import EpisodeRunner
from upweight.training.agreement import RatedAnswers, rated_splits
from upweight.training.checkpoints import Checkpoints
from upweight.training.evaluator import Evaluator, EvaluatorSettings, reward_facts
from upweight.training.learner import PolicyLearner
from upweight.training.loader import HeldOutMetrics, Loader
from upweight.training.loop import Loop
from upweight.training.selection import AGREEMENT
from upweight.training.validation import Validator


def validator_for(
    plan: Plan,
    loader: Loader,
    loss: LossFunction,
    rewards: Rewards,
    cache: Cache,
    trained: set[bytes],
) -> Validator:
    """`trained` holds the ids of the prompts that the model has been or will be trained on."""
    settings, splits, learner, evaluator = plan.settings, plan.splits, loader.learner, None
    source = settings.definition.source
    rated: dict[HeldOut, RatedAnswers] = {}
    if isinstance(learner, PolicyLearner):
        params = sampling_params(
            learner.policy, settings, settings.eval_temperature, settings.eval_samples
        )
        episodes = EpisodeRunner.of(settings, learner.policy.codec)
        part = settings.part(EvaluatorSettings)
        evaluator = Evaluator(part, params, rewards, cache, episodes, trained)
        if AGREEMENT in source.val_metrics(settings) and has_ratings(splits.train):
            start = Reference(learner.policy, Checkpoints.of_run(settings.out).weights)
            rated = rated_splits(splits, trained, learner.policy, start, cache)
    own = source.val_metrics(settings)[0]
    by_ratings = source.follows_ratings() and not rewards.trained
    return Validator(loader, loss, splits, plan.select, evaluator, own, rated, by_ratings)


def _changes(before: HeldOutMetrics, after: HeldOutMetrics) -> dict[str, Interval | None]:
    return {
        f"{name}_change": change_interval(paired_changes(before.by_prompt[name], values))
        for name, values in after.by_prompt.items()
    }


def final_results(
    settings: TrainConfig, loop: Loop, validator: Validator, given: Sequence[str]
) -> Results:
    state, rewards, splits, learner = (
        loop.state,
        loop.rewards,
        validator.splits,
        loop.loader.learner,
    )
    if isinstance(learner, PolicyLearner):
        learner.reference.move_to(None if settings.reference else 0)  # undoes any refresh
    measured_after, later = validator.test(with_kl=True)
    agreement = validator.agreement(is_trained=state.best_step > 0)
    loop.load_weights(0)
    measured_before, earlier = validator.test(with_kl=bool(settings.reference))
    evaluator = validator.evaluator
    before, after = evaluator.scored_together(earlier, later) if evaluator else ([], [])
    gold = validator.gold()
    warnings = [*overlap_warnings(splits, trained_before(settings.model)), *given]
    if isinstance(learner, PolicyLearner) and trains_on_logs(settings, splits):
        warnings += cut_answer_warnings(learner.policy.codec, splits.train)
    if state.skipped:
        warnings.append(
            f"{state.skipped} updates were skipped: their gradients were not finite. "
            "If that is many, try a lower --lr or --dtype float32."
        )
    notes = []
    if state.global_step < state.max_steps:
        notes.append(
            f"A callback ended the run after {state.global_step} of {state.max_steps} updates."
        )
    if splits.val and not splits.test:
        notes.append("Before and after are measured on the prompts that chose the model.")
    elif validator.rated_split == "val":
        notes.append("--test has no rated answers, so agreement is that of the validation ones.")
    if rewards.failures:
        notes.append(f"A reward failed on {rewards.failures:,} of {rewards.calls:,} answers.")
    facts = reward_facts(rewards)
    if not evaluator:
        facts["gain_reason"] = "A reward model scores answers, and writes none of its own."
    elif rewards.trained and not splits.test:
        facts["gain_reason"] = "No test prompts were held out. Give --test."
    return conclude(
        before=before,
        after=after,
        gold=gold,
        rows=state.log_history,
        before_metrics=measured_before.metrics,
        after_metrics=({} if rewards.trained else agreement.metrics) | measured_after.metrics,
        intervals=agreement.intervals
        | measured_after.intervals
        | _changes(measured_before, measured_after),
        text_metrics=settings.metrics,
        warnings=warnings,
        notes=notes,
        method=settings.definition.name,
        model=settings.model,
        steps=state.global_step,
        best_step=state.best_step,
        select=validator.select if splits.val else None,
        seconds=state.seconds,
        reward_calls=rewards.calls,
        advantages=loop.loader.advantage_stats,
        **facts,
        **(evaluator.description() if evaluator else {}),
    )
