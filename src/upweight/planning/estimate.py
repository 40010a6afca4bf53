"""`train --dry-run`: a run's steps, tokens and memory, from a configuration and a tokenizer."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice
from statistics import fmean

from upweight.data.records import Group
from upweight.data.splits import Splits
from upweight.engine.batching import micro_batches
from upweight.engine.choice import choose_engine
from upweight.engine.collator import Collator
from upweight.engine.hardware import Hardware, asks_for_shards
from upweight.errors import UserError
from upweight.methods.config import TrainConfig
from upweight.models.build import build_codec
from upweight.models.passes import Batches
from upweight.models.policy import Policy
from upweight.models.storage.source import ModelSource
from upweight.models.storage.weights import unwrapped
from upweight.planning import footprint
from upweight.planning.footprint import Pass
from upweight.planning.lengths import cut_answer_warnings
from upweight.planning.skeleton import FP32, Skeleton
from upweight.planning.workload import policy_items, sample_of, scorer_items, trains_on_logs
from upweight.runtime.terminal import counted
from upweight.sampling.answers import sampling_params
from upweight.sources.source import Workload

Items = Sequence[Sequence[Group]]
TRAINING = "gradients and activations"


@dataclass(frozen=True)
class Estimate:
    """What a run will need."""

    weights: int
    tokens: float
    """In a typical update, over all processes."""
    held: dict[str, float]
    """Bytes that each process holds throughout."""
    passing: dict[str, float]
    """Bytes that it needs in one phase each. Only the largest counts towards the peak."""
    micro_batch_tokens: int
    """In the largest training pass."""
    activations: float
    """That pass's bytes."""

    @property
    def peak(self) -> float:
        return sum(self.held.values()) + max(self.passing.values())


def describe_estimate(settings: TrainConfig, splits: Splits, stand_in: str | None) -> str:
    """As YAML comments. `stand_in` is a model of the same shape, where this one is yet to come."""
    workload = settings.definition.source.workload(settings, splits)
    at_most = "at most " * workload.may_shrink
    lines = [f"Updates: {at_most}{workload.updates:,}"]
    if stand_in:
        lines.append(f"The model does not exist yet, so {stand_in} stands in for it.")
        settings = settings.with_model(stand_in)
    try:
        source = ModelSource.find(settings)
    except UserError as error:
        lines.append(f"Tokens and memory are not estimated. {error}")
    else:
        found = estimate(settings, splits, workload, source)
        lines += _lines(found, workload, settings, Hardware.choose(settings, source.config))
        if trains_on_logs(settings, splits):
            codec = build_codec(None, source, settings)
            lines += (f"Warning: {line}" for line in cut_answer_warnings(codec, splits.train))
    return "\n".join(f"# {line}" for line in "\n".join(lines).splitlines())


def estimate(
    settings: TrainConfig, splits: Splits, workload: Workload, source: ModelSource
) -> Estimate:
    sizer = _Sizer(settings, splits, workload, Hardware.choose(settings, source.config))
    model = sizer.skeleton(source, trains=True)
    if settings.definition.source.trains_scorer:
        return sizer.scorer(model, source)
    return sizer.policy(model, source)


class _Sizer:
    """Works out one run's estimate, from models on the meta device."""

    def __init__(
        self, settings: TrainConfig, splits: Splits, workload: Workload, hardware: Hardware
    ) -> None:
        self._settings, self._splits, self._workload = settings, splits, workload
        self._hardware = replace(hardware, sharded=False)
        self._sample = sample_of(workload, splits.train, settings.seed)
        self._processes = _process_count(settings)

    def skeleton(self, source: ModelSource, trains: bool) -> Skeleton:
        shards = self._processes if asks_for_shards(self._settings) else 1
        return Skeleton.build(source, self._settings, self._hardware.dtype, shards, trains)

    def scorer(self, model: Skeleton, source: ModelSource) -> Estimate:
        limit = self._settings.prompt_limit + self._settings.completion_limit
        items = scorer_items(self._sample, source.tokenizer, min(limit, source.context or limit))

        def shape(groups: Sequence[Group]) -> tuple[int, int]:
            lengths = [len(row) for group in groups for row in group.completions]
            return len(lengths), max(lengths)

        def cost(groups: Sequence[Group]) -> int:
            return math.prod(shape(groups))

        plan = partial(micro_batches, cost=cost, budget=self._hardware.micro_batch_tokens)
        largest = Pass.of_scorer(model, *shape(self._largest_batch(items, plan, cost)))
        training = {TRAINING: self._training(model, largest)}
        weights, held = model.model.num_parameters(), self._own_parts(model)
        activations = largest.activations(model)
        return Estimate(weights, self._tokens(items), held, training, largest.tokens, activations)

    def policy(self, model: Skeleton, source: ModelSource) -> Estimate:
        settings, splits = self._settings, self._splits
        inner, sample = unwrapped(model.model), self._sample
        engine = choose_engine(Collator(inner), model.dtype, settings.engine == "plain")
        policy = Policy(model.model, build_codec(inner, source, settings), engine, self._hardware)
        if settings.image_features:  # Features take no tokens.
            sample = [replace(example, images=()) for example in sample]
        items = policy_items(sample, policy.codec, self._workload.samples, settings)
        batch = self._largest_batch(items, policy.micro_batches, engine.cost)
        largest = Pass.of_policy(model, policy, batch)
        held = self._own_parts(model) | {"reference": self._reference(model)}
        training, activations = self._training(model, largest), largest.activations(model)
        if settings.keep:  # The starting weights, and a second gradient.
            held["--keep"] = 2 * FP32 * model.trained_weights
        if teacher := settings.local_teacher:
            held["teacher"] = self._auxiliary(teacher, trains=False).frozen_bytes
        if settings.critic != "shared":
            critic = (
                model if settings.critic == "separate" else self._auxiliary(settings.critic, True)
            )
            held["critic"] = sum(self._own_parts(critic).values())
            scale = critic.model.num_parameters() / model.model.num_parameters()
            its_pass = Pass(largest.tokens, scale * largest.saved)
            training += self._training(critic, its_pass)
            activations += its_pass.activations(critic)

        prompts = [item[0].prompt for item in items]
        prefill = Pass.of_policy(model, policy, [Group(max(prompts, key=len), [[0]])])

        def decoding(count: int, samples: int) -> float:
            own = list(islice(cycle(prompts), math.ceil(count / self._processes)))
            how = sampling_params(policy, settings, 1.0, samples)
            return footprint.decoding_bytes(model, policy, prefill, own, how)

        judged = max(len(splits.val) * settings.scores_answers, len(splits.test))
        rollout = min(settings.rollout_size or len(splits.train), len(splits.train))
        rollout *= bool(settings.samples)
        passing = {
            TRAINING: training,
            "decoding": max(
                decoding(judged, settings.eval_samples), decoding(rollout, settings.samples or 1)
            ),
        }
        if self._workload.fits_baseline and self._hardware.device.type == "cpu":
            fitted = min(settings.value_prompts, len(splits.train))
            passing["the baseline's states"] = footprint.baseline_bytes(model, prompts, fitted)
        weights = model.model.num_parameters()
        return Estimate(weights, self._tokens(items), held, passing, largest.tokens, activations)

    def _own_parts(self, model: Skeleton) -> dict[str, float]:
        return {
            "frozen weights": model.frozen_bytes,
            "trained weights": FP32 * model.trained_weights,
            "optimizer": footprint.optimizer_bytes(self._settings) * model.trained_weights,
        }

    def _training(self, model: Skeleton, largest: Pass) -> float:
        return FP32 * model.trained_weights + largest.activations(model)

    def _reference(self, model: Skeleton) -> float:
        """Its bytes. There are none if all its log-probs are cached before training."""
        settings = self._settings
        if settings.reference:
            return self._auxiliary(settings.reference, trains=False).frozen_bytes
        is_live = settings.kl_weight and settings.kl_estimator == "full"
        return FP32 * model.trained_weights if settings.samples or is_live else 0

    def _auxiliary(self, name: str, trains: bool) -> Skeleton:
        """A model that an earlier stage has yet to make is assumed to have the policy's shape."""
        try:
            source = ModelSource.find(self._settings.with_model(name))
        except UserError:
            source = ModelSource.find(self._settings)
        return self.skeleton(source, trains)

    def _largest_batch(
        self,
        items: Items,
        plan: Callable[[Sequence[Group]], Batches],
        cost: Callable[[Sequence[Group]], int],
    ) -> list[Group]:
        """The costliest micro-batch in one process's share of a few updates."""
        size, batches = math.ceil(self._workload.batch_size / self._processes), []
        for start in range(0, len(items), size):
            groups = [group for item in islice(cycle(items), start, start + size) for group in item]
            batches += [[groups[index] for index in batch] for batch in plan(groups)]
        return max(batches, key=cost)

    def _tokens(self, items: Items) -> float:
        """Of an update, with each item's prompt once."""
        answers = (sum(len(ids) for group in item for ids in group.completions) for item in items)
        return self._workload.batch_size * (
            fmean(len(it[0].prompt) for it in items) + fmean(answers)
        )


def _process_count(settings: TrainConfig) -> int:
    return settings.processes or int(os.environ.get("WORLD_SIZE") or 1)


def _lines(
    found: Estimate, workload: Workload, settings: TrainConfig, hardware: Hardware
) -> Iterator[str]:
    about = "at most" if settings.samples or workload.may_shrink else "about"
    total = found.tokens * workload.updates
    yield f"Tokens: {about} {total:,.0f}, or {found.tokens:,.0f} an update"
    count, how = _process_count(settings), "fsdp" if asks_for_shards(settings) else "ddp"
    each = f" in each of {counted(count, 'process', 'processes')} ({how})" if count > 1 else ""
    yield f"Memory: about {_size(found.peak)}{each} on {hardware}"
    yield from (f"  {name:<28}{_size(size):>10}" for name, size in found.held.items() if size)
    yield "  and the largest of:"
    yield from (f"    {name:<26}{_size(size):>10}" for name, size in found.passing.items() if size)
    yield "Not counted: the libraries, the data, reward models and image encoding."


def _size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{math.ceil(count / 1e6):,} MB"
