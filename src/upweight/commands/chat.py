"""`chat`: a conversation with a model, asked as it was trained."""

import logging
from collections.abc import Callable, Sequence

from upweight.commands.inputs import system_turns, warn_if_untrained
from upweight.data.records import Example, Message
from upweight.data.thinking import split_thinking
from upweight.errors import UserError
from upweight.models.build import build_auxiliary, build_policy
from upweight.models.policy import Policy
from upweight.models.storage.source import ModelSource
from upweight.planning.prompts import with_prompt_defaults
from upweight.planning.starting_models import require_same_start, starting_settings
from upweight.runtime.terminal import counted
from upweight.sampling.answers import Generated, sampling_params
from upweight.settings.commands import ChatSettings

log = logging.getLogger(__name__)


class Conversation:
    """One model's side of a chat. A model that takes plain text gets each message alone."""

    def __init__(self, policy: Policy, settings: ChatSettings, opening: list[Message]) -> None:
        self._policy, self._settings, self._opening = policy, settings, opening
        self._params = sampling_params(policy, settings, settings.temperature_for(1), samples=1)
        self._answers = 0
        self.restart()

    def restart(self) -> None:
        self._turns, self._prefixes = self._opening, self._policy.decoder.prefix_cache()

    def answer(self, text: str, show: Callable[[str], None]) -> list[str]:
        """`show` gets the answer so far, whenever it grows. Returns what the limits cut."""
        policy, stop = self._policy, self._params.stop
        turns = [*self._turns, Message(role="user", content=text)]
        example = Example(turns if self._settings.chat else text)
        [encoded] = policy.codec.encode([example])
        prompt, key = encoded.group.prompt, (self._settings.seed, self._answers)
        self._answers += 1

        def watch(ids: Sequence[int]) -> None:
            show(settled(policy.decoder.text(ids, stop), stop))

        rollout = policy.decoder.stream(prompt, key, self._params, watch, self._prefixes)
        answer = Generated.of(policy, example, prompt, rollout, stop).answer
        show(answer.text)
        # Chat templates leave out the reasoning of earlier turns.
        said = split_thinking(answer.text, answer.thinking_opened).answer
        self._turns = [*turns, Message(role="assistant", content=said)]

        limits, cuts = policy.codec.settings, []
        if encoded.is_prompt_cut:
            cuts.append(
                f"The oldest text was left out, to fit {counted(limits.prompt_limit, 'token')} "
                "(--max-prompt-tokens)."
            )
        if answer.truncated:
            cuts.append(
                f"An answer was cut off at {counted(limits.completion_limit, 'token')} "
                "(--max-completion-tokens)."
            )
        return cuts


def settled(text: str, stop: Sequence[str]) -> str:
    """Without an end that later tokens may change: half a character, or a stop string's start."""
    text = text.rstrip("\N{REPLACEMENT CHARACTER}")
    starts = (string[:end] for string in stop for end in range(1, len(string)))
    return text.removesuffix(max(filter(text.endswith, starts), key=len, default=""))


def open_chat(settings: ChatSettings) -> list[Conversation]:
    """The model's conversation, after that of any model that it is compared with."""
    warn_if_untrained(settings.model)
    opening, source = system_turns(settings), ModelSource.find(settings)
    if settings.chat is None:
        has_template = settings.chat_template or source.tokenizer.chat_template
        settings = settings.model_copy(update={"chat": bool(has_template)})
    if opening:
        settings = settings.model_copy(update={"chat": True})
    elif not settings.chat:
        log.info("This model takes plain text, so each line stands alone. --chat keeps the turns.")
    settings = with_prompt_defaults(settings, source, [Example("Hello")], samples=True)
    before = _before(settings, source)
    policies = [build_policy(source, settings, settings)]
    if before:
        log.info("Before is %s, and after is %s.", before.model, settings.model)
        policies.insert(0, build_auxiliary(policies[0], before))
        if not settings.reference:
            require_same_start(settings.model, before)
    return [Conversation(policy, settings, opening) for policy in policies]


def _before(settings: ChatSettings, source: ModelSource) -> ChatSettings | None:
    if settings.reference:
        return settings.with_model(settings.reference)
    if not settings.compare:
        return None
    if started := starting_settings(settings):
        return started
    if source.adapter:
        return settings.with_model(source.base)
    raise UserError(
        f"{settings.model} is no run folder or adapter, so the model that it started from is not "
        "known. Name it with --reference."
    )
