"""Setting up what a run is measured by, and comparing its best model with its starting one."""

from collections.abc import Sequence

from upweight.data.records import Example
from upweight.data.splits import HeldOut, has_ratings
from upweight.evaluation.agreement import AGREEMENT
from upweight.evaluation.measures import Measured, Subject, measure
from upweight.evaluation.results import Results, conclude
from upweight.evaluation.warnings import more_loops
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
from upweight.runtime.terminal import counted
from upweight.sampling.answers import sampling_params
from upweight.sampling.episodes.runner import EpisodeRunner
from upweight.trainer_state import TrainerState
from upweight.training.agreement import RatedAnswers, rated_splits
from upweight.training.evaluator import Draft, Evaluator, reward_facts
from upweight.training.learner import PolicyLearner
from upweight.training.loader import Loader
from upweight.training.loop import Loop
from upweight.training.validation import Validator

_SHOWN_ANSWERS = 16
_JUDGED_ANSWERS = 32
"""Where ratings are the only evidence, enough for a blind comparison to show a clear win."""


def validator_for(
    plan: Plan,
    loader: Loader,
    loss: LossFunction,
    rewards: Rewards,
    cache: Cache,
    trained: set[bytes],
    start: Reference | None,
) -> Validator:
    """`trained` holds the ids of the prompts that the model has been or will be trained on."""
    settings, splits, evaluator = plan.settings, plan.splits, None
    own = settings.definition.source.val_metrics(settings)
    rated: dict[HeldOut, RatedAnswers] = {}
    if isinstance(loader.learner, PolicyLearner):
        policy = loader.learner.policy
        params = sampling_params(policy, settings, settings.eval_temperature, settings.eval_samples)
        episodes = EpisodeRunner.of(settings, policy.codec)
        evaluator = Evaluator(settings, params, rewards, cache, episodes, trained)
        if start and AGREEMENT in own and has_ratings(splits.train):
            rated = rated_splits(splits, trained, policy, start, cache, AGREEMENT in plan.select)
    return Validator(settings, splits, plan.select, loader, loss, own[0], evaluator, rated)


def final_results(
    settings: TrainConfig, loop: Loop, validator: Validator, plan_warnings: Sequence[str]
) -> Results:
    """Measured on the test prompts or, where there are none, on the validation prompts."""
    state, rewards, learner = loop.state, loop.rewards, loop.loader.learner
    splits, evaluator, rated = validator.splits, validator.evaluator, validator.rated
    split: HeldOut = "test" if splits.test else "val"
    by_ratings = has_ratings(splits.train) and not rewards.trained
    shown = splits.held_out[split][: _JUDGED_ANSWERS if by_ratings else _SHOWN_ANSWERS]
    # Rewards are never measured on the prompts that chose the model.
    asked = splits.test if settings.scores_answers else shown

    def take(with_kl: bool) -> tuple[Measured, list[Draft]]:
        own = loop.loader.measure(split, loop.loss)
        if not (evaluator and isinstance(learner, PolicyLearner)):
            return own, []
        found = measure(Subject((), learner.policy, splits.held_out[split], own), settings.metrics)
        if not splits.held_out[split]:
            found |= measure(Subject((), learner.policy, splits.train), only="skills")
        reference = learner.reference.active if with_kl else None
        return found, evaluator.drafts(learner.generator, asked, reference)

    warnings = [*overlap_warnings(splits, trained_before(settings.model)), *plan_warnings]
    if isinstance(learner, PolicyLearner):
        learner.reference.move_to(None if settings.reference else 0)  # undoes any refresh
        if trains_on_logs(settings, splits):
            warnings += cut_answer_warnings(learner.policy.codec, splits.train)
    measured_after, later = take(with_kl=True)
    if answers := rated.get("test") or rated.get("val"):
        log_ratios = answers.log_ratios if state.best_step else dict
        found = measure(Subject(ratings=answers.pairs, log_ratios=log_ratios))
        if rewards.trained:  # The gain is the evidence, so agreement stays out of the table.
            found.metrics.clear()
        measured_after = found | measured_after
    if loop.keeper:
        measured_after |= measure(Subject(kept=loop.keeper.answers()))
    best_step = state.best_step
    set_aside = [] if best_step else _last_answers(loop, evaluator, asked[:_SHOWN_ANSWERS])
    loop.load_weights(0)
    measured_before, earlier = take(with_kl=bool(settings.reference))
    if loops := _loops(settings, earlier, later) if best_step and splits.val else None:
        best_step, set_aside = 0, later
        later, measured_after = earlier, measured_before
    facts = evaluator.compared(earlier, later, asked) if evaluator else {}
    facts |= reward_facts(rewards)
    if by_ratings and evaluator:
        facts["logs"] = [*splits.train, *splits.val, *splits.test]
    if not evaluator:
        facts["gain_reason"] = "A reward model scores answers, and writes none of its own."
    elif rewards.trained and not splits.test:
        facts["gain_reason"] = "No test prompts were held out. Give --test."
    if state.skipped:
        warnings.append(
            f"Skipped {counted(state.skipped, 'update')} whose gradient was not finite. "
            "If that is many, try a lower --lr or --dtype float32."
        )
    # A run that resumes after its last validation makes none, so only its log can tell.
    used = [n for n in validator.select if any(f"val/{n}" in row for row in state.log_history)]
    return conclude(
        rows=state.log_history,
        measured_before=measured_before,
        measured_after=measured_after,
        warnings=warnings,
        notes=_notes(loop, validator),
        set_aside=[draft.output for draft in set_aside],
        set_aside_reason=loops,
        method=settings.definition.name,
        model=settings.model,
        steps=state.global_step,
        best_step=best_step,
        select=next(iter(used or validator.select), None) if splits.val else None,
        seconds=state.seconds,
        reward_calls=rewards.calls,
        advantages=loop.loader.advantage_stats,
        **facts,
    )


def trained_step(state: TrainerState) -> int:
    """That of the model to show if the starting one is kept. 0 if training changed nothing."""
    if state.unmoved_steps >= state.global_step:
        return 0
    return state.best_step or state.global_step


def _last_answers(loop: Loop, evaluator: Evaluator | None, asked: Sequence[Example]) -> list[Draft]:
    """The trained model's, for a report on a run that kept its starting one."""
    learner, step = loop.loader.learner, trained_step(loop.state)
    if not (step and evaluator and isinstance(learner, PolicyLearner)):
        return []
    loop.load_weights(step)
    return evaluator.drafts(learner.generator, asked)


def _loops(settings: TrainConfig, before: Sequence[Draft], after: Sequence[Draft]) -> str | None:
    """Pushing bad answers down can cause loops, which no measure of logged answers shows."""
    is_judged = settings.select or settings.trains_on_reward
    if is_judged or not settings.definition.source.follows_ratings():
        return None
    return more_loops([one.output for one in before], [one.output for one in after])


def _notes(loop: Loop, validator: Validator) -> list[str]:
    state, rewards, notes = loop.state, loop.rewards, []
    if state.global_step < state.max_steps:
        planned = counted(state.max_steps, "update")
        notes.append(f"A callback ended the run after {state.global_step:,} of {planned}.")
    if validator.select and validator.splits.val and not validator.splits.test:
        notes.append("Before and after are measured on the prompts that chose the model.")
    elif list(validator.rated) == ["val"]:
        notes.append("--test has no rated answers, so agreement is that of the validation ones.")
    if rewards.failures:
        notes.append(
            f"A reward failed on {rewards.failures:,} of {counted(rewards.calls, 'answer')}."
        )
    return notes
