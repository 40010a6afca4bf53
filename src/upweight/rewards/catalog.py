"""Loading the rewards that the settings name. The built-in models are declared here."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from upweight.data.records import Example
from upweight.errors import UserError
from upweight.rewards import functions, matching, simple
from upweight.rewards.base import ModelReward, Reward
from upweight.rewards.judged import judge_reward
from upweight.rewards.outcomes import Component
from upweight.rewards.total import Rewards, by_unique_name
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


def load_rewards(
    settings: RewardSettings,
    train: Iterable[Example],
    cache: Cache,
    device: str,
    state: TrainerState,
) -> Rewards:
    """Loads settings that `check_rewards` has passed. `train` is read only to fit tfidf."""
    is_read = any(spec.kind == "tfidf" and not spec.corpus for spec in settings.reward)
    corpus = [one.text for example in train for one in example.completions] if is_read else []

    def build(spec: RewardSpec) -> Reward:
        if spec.kind == "judge":
            return judge_reward(spec, settings, cache, device)
        if spec.kind == "function":
            return functions.function_reward(spec, cache, state, settings)
        if spec.kind in NEEDS_GOLD:
            return matching.gold_reward(spec, settings.exact_match_rule == "squad")
        if _loads_model(spec):
            from upweight.rewards.models import model_reward  # imports torch

            return model_reward(spec, _declared(spec), cache, device)
        return simple.tfidf_reward(spec, corpus) if spec.kind == "tfidf" else simple.reward(spec)

    named = by_unique_name(settings.reward)
    # Models come last, so that a mistake in another reward shows at once.
    order = sorted(named, key=lambda name: _loads_model(named[name]))
    built = {name: build(named[name]) for name in order}
    components = [Component(name, spec, built[name]) for name, spec in named.items()]
    return Rewards(components, settings.max_reward_failures)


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
    """Set output=logit for each model with one logit, since a sigmoid makes all large ones 1."""
    chosen = [spec for spec in specs if _takes_logit(spec)]
    for spec in chosen:
        log.info(
            "Reward %s is taken as its logit. Add ,output=probability for the sigmoid.", spec.name
        )
    return [spec.as_logit() if spec in chosen else spec for spec in specs]


def _takes_logit(spec: RewardSpec) -> bool:
    needs_probability = spec.sentences and spec.neutral == 0.5  # That default is a probability.
    if spec.kind != "hf" or spec.output or needs_probability:
        return False
    model = model_and_label(str(spec.use))[0]
    if Path(model).is_absolute() and not Path(model).exists():
        return False  # An earlier stage may yet make it, and this is asked again then.
    from upweight.rewards.checkpoints import has_one_logit  # imports torch

    return has_one_logit(model)


def _loads_model(spec: RewardSpec) -> bool:
    return spec.kind == "hf" or spec.kind in MODELS or str(spec.use).startswith("judge:hf:")


def _declared(spec: RewardSpec) -> ModelReward:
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
