"""From a reward's settings to the reward. The built-in models are declared here."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from upweight.errors import UserError
from upweight.rewards import functions, matching, statistics
from upweight.rewards.base import ModelReward, Reward
from upweight.rewards.environment import environment_reward
from upweight.rewards.judged import judge_reward
from upweight.runtime.cache import Cache
from upweight.settings.rewards import NEEDS_GOLD, RewardSettings, RewardSpec, model_and_label
from upweight.trainer_state import TrainerState

MODELS = {
    "fluency": ModelReward("textattack/roberta-base-CoLA", "{completion}", labels=(1,)),
    "depth": ModelReward("microsoft/DialogRPT-depth", "{turns}{completion}"),
    "updown": ModelReward("microsoft/DialogRPT-updown", "{turns}{completion}"),
    "faithdial": ModelReward(
        "McGill-NLP/roberta-large-faithcritic", "{knowledge}", "{completion}", ("entailment", 0)
    ),
    "safe": ModelReward("", "{turns}{completion}{eos}", labels=(0,)),
    "sentiment": ModelReward(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "{completion}"
    ),
    "text_sim": ModelReward(
        "sentence-transformers/all-MiniLM-L6-v2", "{bare_prompt}", "{completion}"
    ),
    "doc_nli_score": ModelReward(
        "facebook/bart-large-mnli", "{bare_prompt}", "{completion}", ("entailment", 0)
    ),
    "p_valid_model": ModelReward("", "{comet_event}", "{comet_inference}"),
    "hh": ModelReward(
        "OpenAssistant/oasst-rm-2.1-pythia-1.4b-epoch-2.5",
        "{marked_turns}{completion}{eos}",
        usual_tokens=1024,
    ),
}
_NOT_ON_THE_HUB = {
    "safe": "ToxiChat's DialoGPT offensiveness classifier",
    "p_valid_model": "the Symbolic Knowledge Distillation critic",
}

log = logging.getLogger(__name__)


def loads_model(spec: RewardSpec) -> bool:
    return spec.kind == "hf" or spec.kind in MODELS or str(spec.use).startswith("judge:hf:")


def check_rewards(specs: Sequence[RewardSpec]) -> None:
    """Raise for what can be known to be wrong without loading or running anything."""
    for spec in specs:
        if spec.kind in _NOT_ON_THE_HUB and not spec.model:
            raise UserError(
                f"The reward {spec.kind} uses {_NOT_ON_THE_HUB[spec.kind]}, a separate download. "
                f"Name its folder, or another classifier: --reward {spec.kind},model=FOLDER"
            )
        if spec.kind == "function" and isinstance(spec.use, str):
            functions.locate(spec.use)


def with_logits(specs: Sequence[RewardSpec]) -> list[RewardSpec]:
    """A reward model is scored by its logit, since a sigmoid makes all large ones 1."""
    chosen = [spec for spec in specs if spec.may_take_logit and _has_one_logit(spec)]
    for spec in chosen:
        log.info(
            "Reward %s is taken as its logit. Add ,output=probability for the sigmoid.", spec.name
        )
    return [spec.as_logit() if spec in chosen else spec for spec in specs]


def _has_one_logit(spec: RewardSpec) -> bool:
    from upweight.rewards.checkpoints import has_one_logit  # imports torch

    return has_one_logit(model_and_label(str(spec.use))[0])


def build(
    spec: RewardSpec,
    corpus: Sequence[str],
    cache: Cache,
    device: str,
    settings: RewardSettings | None = None,
    trainer_state: TrainerState | None = None,
) -> Reward:
    settings = settings or RewardSettings()
    if spec.kind == "judge":
        return judge_reward(spec, settings, cache, device)
    if spec.kind == "function":
        state = trainer_state or TrainerState()
        return functions.function_reward(spec, cache, state, settings)
    if spec.kind in NEEDS_GOLD:
        return matching.gold_reward(spec, settings.exact_match_rule == "squad")
    if spec.kind == "environment":
        return environment_reward()
    if spec.kind == "tfidf":
        return statistics.tfidf_reward(spec, corpus)
    if spec.kind == "regex":
        return statistics.regex_reward(spec)
    if spec.kind == "length":
        return statistics.length_reward(spec)

    # Only the rewards below need torch.
    from upweight.rewards.classifier import classifier_reward
    from upweight.rewards.similarity import similarity_reward

    builder = similarity_reward if spec.kind == "text_sim" else classifier_reward
    return builder(spec, _resolve(spec), cache, device)


def _resolve(spec: RewardSpec) -> ModelReward:
    """A built-in's declaration with the user's options laid over it."""
    model, label = model_and_label(str(spec.use)) if spec.kind == "hf" else (spec.model, None)
    usual = MODELS.get(spec.kind, ModelReward(""))
    return replace(
        usual,
        model=model or usual.model,
        template=spec.template or usual.template,
        pair_template=spec.pair_template or usual.pair_template,
        label=label or spec.label,
    )
