"""What `train` takes whatever the method. `methods/config.py` adds each method's own."""

from pathlib import Path

from upweight.settings.base import Rules, is_url
from upweight.settings.data import DateSettings, ReadSettings
from upweight.settings.decoding import DecodingSettings, MetricSettings
from upweight.settings.episodes import EpisodeSettings
from upweight.settings.losses import PolicyGradientSettings, WeightedSettings
from upweight.settings.model import AdapterSettings, ModelSettings
from upweight.settings.optimizer import OptimizerSettings
from upweight.settings.prompts import PromptSettings
from upweight.settings.rewards import RewardSettings
from upweight.settings.run import BudgetSettings, HeldOutSettings, RunSettings
from upweight.settings.serving import GeneratorSettings, TeacherSettings
from upweight.settings.sources import (
    BaselineSettings,
    CriticSettings,
    DrawSettings,
    GroupSettings,
    ImitationSettings,
    KeepSettings,
    OnlineSettings,
    PreferenceSettings,
    ReferenceSettings,
    RolloutSettings,
)


class TrainSettings(
    TeacherSettings,
    CriticSettings,
    GroupSettings,
    OnlineSettings,
    RolloutSettings,
    PreferenceSettings,
    ImitationSettings,
    DrawSettings,
    BaselineSettings,
    PolicyGradientSettings,
    WeightedSettings,
    ReferenceSettings,
    KeepSettings,
    EpisodeSettings,
    MetricSettings,
    GeneratorSettings,
    DecodingSettings,
    OptimizerSettings,
    AdapterSettings,
    RewardSettings,
    PromptSettings,
    DateSettings,
    ReadSettings,
    ModelSettings,
    HeldOutSettings,
    BudgetSettings,
    RunSettings,
):
    """All of a run's settings. What wires a run together hands each part its own, by `part`."""

    @property
    def trains_on_reward(self) -> bool:
        """An environment is taken to have one until its file has been run."""
        is_to_come = self.environment and not self._knows_environment
        return bool(is_to_come) or any(spec.train for spec in self.reward)

    @property
    def scores_answers(self) -> bool:
        """Whether there is anything to measure the model's own answers with."""
        return bool(self.reward or self.metrics)

    @property
    def is_advantage_weighted(self) -> bool:
        """Whether the method's loss is marked so. A user's own is not."""
        return False

    @property
    def samples_off_policy(self) -> bool:
        """Whether rollouts come from a server or from older weights, and need correcting."""
        return bool(self.generator or self.max_staleness)

    @property
    def judge_ledgers(self) -> Path:
        return Path(self.out, "judges").expanduser()

    @property
    def peak_lr(self) -> float:
        return self.lr if self.lr is not None else 2e-5 if self.lora_rank == 0 else 2e-4

    def changed(self) -> set[str]:
        """The settings that are not at their defaults."""
        return {key for key, value in self if value != type(self).model_fields[key].default}

    def rules(self) -> Rules:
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
                self.value_source == "generations" and not self.trains_on_reward,
                "--value-source generations needs a --reward to score them.",
            ),
            (
                self.adaptive_kl and self.kl_weight == 0,
                "--adaptive-kl needs a --kl-weight above 0.",
            ),
            (
                self.truncation_buffer and not self.truncation_penalty,
                "--truncation-buffer needs a --truncation-penalty.",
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
                is_url(self.reference),
                "Training needs the --reference's own weights. To compare with a model on a "
                "server, give its URL to `upweight evaluate`.",
            ),
            (self.keep_weight != 1 and not self.keep, "--keep-weight needs a --keep."),
            (
                self.reference_free and self.reference,
                "--reference-free uses no --reference. Leave one out.",
            ),
            (
                self.val == "none" and self.refresh_threshold is not None,
                "--refresh-threshold needs validation, which --val none turns off.",
            ),
            (
                self.has_episodes and self.value_source == "generations",
                "--value-source generations runs no episodes. Use logs or groups.",
            ),
            *self.episode_rules(self.beams),
            *self.decoding_rules(self.eval_temperature, self.eval_samples, "--eval-temperature"),
            *self.generator_rules(
                self.beams, self.repetition_penalty, max(self.temperature, self.eval_temperature)
            ),
            (
                self.max_staleness and not self.tool_threads,
                "--max-staleness runs episodes in the background, and so not in the main thread. "
                "Leave it or --no-tool-threads out.",
            ),
            (
                self.generator and self.add_tokens,
                "A server lacks the tokens of --add-tokens. Add them in a run of their own, and "
                "serve its merged model.",
            ),
        ]
