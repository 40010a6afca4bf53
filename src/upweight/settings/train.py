"""Everything that `train` takes."""

from pathlib import Path
from typing import Any, Self

from pydantic import field_validator, model_validator

from upweight.settings.base import anchored, flag
from upweight.settings.data import ReadSettings
from upweight.settings.decoding import DecodingSettings, MetricSettings
from upweight.settings.families import (
    defaults_of,
    family_of,
    refused_keys,
    weight_of,
)
from upweight.settings.methods import (
    OfflineSettings,
    OnlineSettings,
    PPOSettings,
    PreferenceSettings,
    RatioSettings,
    RolloutSettings,
)
from upweight.settings.model import AdapterSettings, ModelSettings
from upweight.settings.optimizer import OptimizerSettings
from upweight.settings.prompts import PromptSettings
from upweight.settings.rewards import RewardSettings
from upweight.settings.run import RunSettings

_PLACES = (
    *("model", "base_model", "tokenizer", "reference", "critic", "image_features"),
    *("data", "val", "test", "out", "cache_dir"),
)
_NOT_PLACES = (None, "none", "shared", "separate")


class TrainSettings(
    PPOSettings,
    OnlineSettings,
    RolloutSettings,
    PreferenceSettings,
    OfflineSettings,
    RatioSettings,
    MetricSettings,
    DecodingSettings,
    OptimizerSettings,
    AdapterSettings,
    RewardSettings,
    PromptSettings,
    ReadSettings,
    ModelSettings,
    RunSettings,
):
    @property
    def family(self) -> str:
        return family_of(self.method)

    @property
    def trains_on_reward(self) -> bool:
        return any(spec.train for spec in self.reward)

    @property
    def weighs_by(self) -> str:
        return weight_of(self.method)

    @property
    def may_group_values(self) -> bool:
        """Whether the baseline may be a prompt's other answers, which published A-LoL's is not."""
        is_usual = self.method == "a_reg" or bool(self.rounds)
        return self.value_source == "groups" or (self.value_source == "auto" and is_usual)

    @property
    def may_generate_values(self) -> bool:
        """Whether the baseline may be fitted on answers that are generated for it."""
        allowed = self.value_source != "logs" and not self.may_group_values
        return allowed and self.weighs_by == "advantage" and self.trains_on_reward

    @property
    def budget_shrinks(self) -> bool:
        """Whether the share of answers with a positive advantage scales the updates down."""
        budgeted = (self.steps is None or self.shrink_steps) and not self.rounds
        return self.weighs_by == "advantage" and self.sampling not in (None, "none") and budgeted

    @property
    def scores_answers(self) -> bool:
        """Whether there is anything to measure the model's own answers with."""
        return bool(self.reward or self.metrics)

    @property
    def judge_ledgers(self) -> Path:
        return Path(self.out, "judges").expanduser()

    @property
    def peak_lr(self) -> float:
        return self.lr if self.lr is not None else 2e-5 if self.lora_rank == 0 else 2e-4

    @property
    def clip_range(self) -> float | None:
        return None if self.clip == "off" else self.clip

    @property
    def dropout_applies(self) -> bool:
        """Dropout would make the policy differ from itself in a ratio or a KL term."""
        plain = self.method in ("nll", "wbc", "r_gold", "a_lol_ref_free", "pro", "reward_model")
        return self.lora_dropout > 0 and (plain or self.reference_free) and not self.kl_weight

    def resolved(self) -> dict[str, Any]:
        """Every setting that the method takes, as a recipe that repeats the run from anywhere."""
        left_out = {"resume", "dry_run", "processes", *self._refused()}
        settled = {"lr": self.peak_lr, "reward": [spec.anchored() for spec in self.reward]}
        values = self.model_copy(update=settled).model_dump(mode="json", exclude=left_out)
        for key in _PLACES:
            if values.get(key) not in _NOT_PLACES:
                values[key] = anchored(values[key])
        return {key: values[key] for key in RunSettings.model_fields if key in values} | values

    def changed(self) -> set[str]:
        """The settings that are not at their defaults."""
        return {key for key, value in self if value != type(self).model_fields[key].default}

    def _refused(self) -> set[str]:
        """auto refuses nothing, since a method's own setting is a reason to choose that method."""
        return set() if self.method == "auto" else refused_keys(self.method, self.rounds)

    @field_validator("method", mode="before")
    @classmethod
    def _without_alias(cls, name: Any) -> Any:
        return "nll" if name == "sft" else name

    @model_validator(mode="after")
    def _complete(self) -> Self:
        for key in sorted(self._refused() & self.changed()):
            hint = f" Did you mean {flag('eval_' + key)}?" * (key in ("samples", "temperature"))
            raise ValueError(f"{self.method} does not take {flag(key)}. Leave it out.{hint}")
        defaults = defaults_of(self.method, self.rounds)
        if self.family == "online":
            defaults["rollout_size"] = self.batch_size * (4 if self.method == "ppo" else 1)
        # Frozen for everyone else; this is the last step of construction.
        vars(self).update({k: v for k, v in defaults.items() if getattr(self, k) is None})
        for is_broken, message in self._rules():
            if is_broken:
                raise ValueError(message)
        return self

    def _rules(self) -> list[tuple[Any, str]]:
        """Combinations that cannot work, each with what to tell the user."""
        method = self.method
        return [
            (self.steps and self.epochs, "Give --steps or --epochs, not both."),
            (
                self.processes and not self.dry_run,
                "--processes is for --dry-run. To train with several, launch with torchrun.",
            ),
            (
                self.quantize != "none" and self.lora_rank == 0,
                "4-bit weights cannot be trained. Raise --lora-rank, or use --quantize none.",
            ),
            (
                self.lora_rank == 0 and (self.lora_targets or self.lora_alpha or self.lora_dropout),
                "--lora-rank 0 trains without an adapter. Leave the other --lora options out.",
            ),
            (
                method == "nll" and self.sampling != "none",
                "nll has no weights to draw answers by. Use --sampling none, or --method wbc.",
            ),
            (
                self.family == "online" and not self.trains_on_reward,
                f"{method} needs a --reward to train on.",
            ),
            (
                self.value_source == "generations" and not self.trains_on_reward,
                "--value-source generations needs a --reward to score them.",
            ),
            (
                method in ("grpo", "rloo") and self.samples == 1,
                f"{method} compares answers to one prompt. Set --samples to 2 or more.",
            ),
            (
                self.family == "online" and (self.rollout_size or 0) % self.batch_size,
                "--rollout-size must be a multiple of --batch-size.",
            ),
            (
                self.adaptive_kl and self.kl_weight == 0,
                "--adaptive-kl needs a --kl-weight above 0.",
            ),
            (
                method == "a_reg" and not self.kl_weight,
                "a_reg needs a --kl-weight above 0, or it would push bad answers down for ever.",
            ),
            (self.rounds and not self.trains_on_reward, "--rounds needs a --reward to score with."),
            (
                self.rounds and self.steps and self.steps < self.rounds,
                "Each round needs an update. Raise --steps, or lower --rounds.",
            ),
            (
                self.rounds and (self.refresh_threshold is not None or self.shrink_steps),
                "--rounds keeps its reference and budget. "
                "Leave --refresh-threshold and --shrink-steps out.",
            ),
            (
                self.reference == "none",
                "Training always has a reference. Leave --reference out for the starting model.",
            ),
            (
                self.reference_free and self.reference,
                "--reference-free uses no --reference. Leave one out.",
            ),
            (
                self.val == "none" and self.refresh_threshold is not None,
                "--refresh-threshold needs validation, which --val none turns off.",
            ),
            *self.decoding_rules(self.eval_temperature, self.eval_samples, "--eval-temperature"),
        ]
