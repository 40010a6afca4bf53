"""Running episodes side by side. A turn is a prompt of ids, so any generator will do."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count, takewhile
from typing import Any

from upweight.data.messages import message_text, trainable
from upweight.data.reading.episodes import task_of
from upweight.data.records import Completion, Episode, Example, Group, Message, as_messages
from upweight.data.thinking import opens_thinking
from upweight.data.tokenizing.codec import TextCodec
from upweight.data.tokenizing.dialogue import Dialogue, ParsedTurn
from upweight.engine.sampler import Rollout, SamplingParams
from upweight.runtime.cache import digest
from upweight.runtime.processes import on_first
from upweight.runtime.user_modules import imported_files
from upweight.sampling.answers import Generated
from upweight.sampling.episodes.sessions import Action, Feedback, Sessions, at_end
from upweight.sampling.episodes.shortening import MARK, shortened
from upweight.sampling.episodes.toolset import Toolset
from upweight.sampling.generator import Generator, KeyedPrompt
from upweight.settings.episodes import EpisodeSettings

_BY_TOKEN = ("logprobs", "entropies", "values")
_SPARE = 2
"""Tokens held in reserve, since two texts may take more when they are joined than apart."""

log = logging.getLogger(__name__)


@dataclass
class _Running:
    """An episode in progress."""

    key: tuple[int, ...]
    """Its prompt's key, and its own number among that prompt's samples."""
    prompt: list[int]
    variables: Mapping[str, Any]
    episode: Episode
    rollout: Rollout = field(default_factory=Rollout)
    calls: Iterator[int] = field(default_factory=lambda: count(1))

    @property
    def name(self) -> str:
        return _name(self.key)

    @property
    def ids(self) -> list[int]:
        return self.prompt + self.rollout.ids

    def extend(self, part: Rollout, sampled: bool) -> None:
        whole = self.rollout
        whole.ids += part.ids
        whole.loss_mask = whole.loss_mask or []
        whole.loss_mask += [sampled] * len(part.ids)
        for name in _BY_TOKEN:  # A generator may not give them all.
            if (own := getattr(whole, name)) or sampled:
                own += getattr(part, name) if sampled else [0.0] * len(part.ids)


class EpisodeRunner:
    """Alternates between the model's turns and the replies to them, for all episodes at once.

    Tools run in a launch's first process alone, so that each call is made once.
    """

    def __init__(self, settings: EpisodeSettings, codec: TextCodec) -> None:
        self._codec, self._max_turns = codec, settings.max_turns
        self._settings, self._toolset = settings.part(EpisodeSettings), Toolset.load(settings)
        self._dialogue = Dialogue(codec, self._toolset.schemas, settings.response_template)
        self.max_tokens = settings.episode_limit(codec.settings.completion_limit)
        self.limits = {"max_turns": self._max_turns, "max_episode_tokens": self.max_tokens}
        self._result_limit = settings.max_tool_result_tokens
        if self._result_limit:
            self.limits["max_tool_result_tokens"] = self._result_limit
        longest = max(self.max_tokens, codec.settings.prompt_limit)
        self._sessions = Sessions(self._toolset, settings, longest)
        self._shortened = self._reported = 0
        at_end(self.close)

    @classmethod
    def of(cls, settings: EpisodeSettings, codec: TextCodec) -> "EpisodeRunner | None":
        return cls(settings, codec) if settings.has_episodes else None

    def run(
        self,
        generator: Generator,
        examples: Sequence[Example],
        keys: Sequence[Sequence[int]],
        params: SamplingParams,
    ) -> list[list[Rollout]]:
        """`params.samples` episodes for each example. Release them once they are scored."""
        params = replace(params, max_tokens=min(params.max_tokens, self.max_tokens))
        generator = generator.for_turns()
        groups = self._start(examples, keys, params.samples)
        everyone = [one for group in groups for one in group]
        active = [one for one in everyone if not one.episode["error"]]
        turns = _first_turns(generator, groups, params)
        for number in range(1, self._max_turns + 1):
            if active and number > 1:
                prompts = [KeyedPrompt(one.ids, (*one.key, number)) for one in active]
                turns = [one for [one] in generator.generate(prompts, replace(params, samples=1))]
            active = active and self._step(active, turns, is_last=number == self._max_turns)
        self._finish(everyone)
        if self._shortened >= 2 * self._reported:
            self._report_shortened()
        return [
            [replace(o.rollout, prompt=o.prompt, episode=o.episode, key=[*o.key]) for o in group]
            for group in groups
        ]

    @property
    def identity(self) -> str:
        """Changes with the tools, their code and the limits."""
        files = [file for own in self._toolset.files for file in (own, *imported_files(own))]
        code = [digest(file.read_bytes()) for file in files]
        return digest(self._settings.model_dump(mode="json"), self._toolset.schemas, code)

    def generated(self, example: Example, rollout: Rollout) -> Generated:
        """Rewards read the last turn as the answer, and all that came before as its prompt."""
        task, episode = self._task(example), rollout.episode
        assert episode and rollout.prompt
        mask = rollout.loss_mask or []
        group = Group(rollout.prompt, [rollout.ids], [mask])
        turns = episode["turns"] or [Message(role="assistant", content="")]
        last = Completion(
            message_text(turns[trainable(turns)[-1]]), None, columns=task.columns, turns=turns
        )
        start = len(mask) - len([*takewhile(bool, reversed(mask))])
        before = self._codec.decode([*rollout.prompt, *rollout.ids[:start]][-16:])
        is_cut = bool(mask) and rollout.ids[-1] not in self._codec.stop_ids
        answer = replace(
            replace(task, prompt=episode["prompt"]).answer(last, task.gold),
            token_ids=rollout.ids,
            truncated=not (rollout.stopped or episode["error"]),
            thinking_opened=is_cut and opens_thinking(before),
            episode=episode,
            turn_ends=group.turn_ends,
            environment=self._sessions.environment(_name(rollout.key)),
        )
        return Generated(answer, group, not answer.truncated)

    def release(self, groups: Sequence[Sequence[Rollout]]) -> None:
        """Their environments may now be reset for other episodes."""
        self._sessions.release([_name(one.key) for group in groups for one in group])

    def close(self) -> None:
        self._sessions.close()
        self._report_shortened()

    def _report_shortened(self) -> None:
        if self._shortened > self._reported:
            self._reported = self._shortened
            log.warning(
                "Tool results and observations shortened so far: %d. They are limited by "
                "--max-tool-result-tokens and --max-episode-tokens, and the first observation by "
                "--max-prompt-tokens.",
                self._shortened,
            )

    def _task(self, example: Example) -> Example:
        task, schemas = task_of(example), self._toolset.schemas
        return replace(task, columns={**task.columns, "tools": schemas}) if schemas else task

    def _start(
        self, examples: Sequence[Example], keys: Sequence[Sequence[int]], samples: int
    ) -> list[list[_Running]]:
        tasks = {
            (*key, sample): task
            for task, key in zip(map(self._task, examples), keys, strict=True)
            for sample in range(samples)
        }
        rows = {_name(key): {**task.columns, "prompt": task.prompt} for key, task in tasks.items()}
        feedback = on_first(lambda: self._sessions.start(rows))
        flat = [self._opened(key, task, feedback[_name(key)]) for key, task in tasks.items()]
        return [flat[start : start + samples] for start in range(0, len(flat), samples)]

    def _opened(self, key: tuple[int, ...], task: Example, start: Feedback) -> _Running:
        """As in TRL, what `reset` returns is added to the prompt's last message."""
        *earlier, last = as_messages(task.prompt)
        whole = observation = self._dialogue.as_data(start.text or "")
        if whole:
            # The observation gets the room that the prompt leaves, and at least half the limit.
            limit = self._codec.settings.prompt_limit
            [used], _ = self._codec.lengths(
                [replace(task, prompt=[*earlier, last], completions=())]
            )
            observation = self._within(whole, max(limit - used - _SPARE, limit // 2))
        prompt: list[Any] = [*earlier, {**last, "content": last["content"] + observation}]
        episode = Episode(
            prompt=prompt,
            turns=[],
            observation=observation,
            reward=None,
            turn_rewards=[],
            failures=[],
            error=start.error,
        )
        self._count_shortened(episode, [whole], [observation])
        [encoded] = self._codec.encode([replace(task, prompt=prompt, completions=())])
        if encoded.is_prompt_cut and observation:
            self._codec.template.warn(
                "A prompt with its observation is cut to --max-prompt-tokens. Raise that."
            )
        variables = self._codec.template.variables(task.columns, prompt)
        return _Running(key, list(encoded.group.prompt), variables, episode)

    def _step(
        self, active: Sequence[_Running], turns: Sequence[Rollout], is_last: bool
    ) -> list[_Running]:
        """Records each episode's new turn, and replies to it. Returns the episodes that go on."""
        parsed = [self._take(one, turn) for one, turn in zip(active, turns, strict=True)]
        actions = {}
        for one, (message, fault) in zip(active, parsed, strict=True):
            calls = [call["function"] for call in message.get("tool_calls", ())]
            is_answer = one.rollout.stopped and not (calls or fault or is_last)
            actions[one.name] = Action(calls, message["content"] if is_answer else None)
        feedback = on_first(partial(self._sessions.step, actions))
        return [
            one
            for one, turn in zip(active, parsed, strict=True)
            if self._reply(one, turn, feedback[one.name], is_last)
        ]

    def _take(self, one: _Running, turn: Rollout) -> ParsedTurn:
        room = self.max_tokens - len(one.rollout.ids)
        if len(turn.ids) > room:
            turn = Rollout(**{name: getattr(turn, name)[:room] for name in ("ids", *_BY_TOKEN)})
        if turn.stopped:
            parsed = self._dialogue.parse(one.ids, turn.ids)
        else:  # Half a call must not be made.
            parsed = ParsedTurn(self._dialogue.as_text(turn.ids))
        for call in parsed.message.get("tool_calls", ()):
            call["id"] = f"call{next(one.calls):05}"
        one.extend(turn, sampled=True)
        one.rollout.stopped = turn.stopped
        message: Any = parsed.message
        one.episode["turns"].append(message)
        return parsed

    def _reply(self, one: _Running, turn: ParsedTurn, feedback: Feedback, is_last: bool) -> bool:
        """Appends the tools' and the user's replies. Returns whether the model has another turn."""
        episode, as_data = one.episode, self._dialogue.as_data
        replies: list[Any] = []
        for call, result in zip(turn.message.get("tool_calls", ()), feedback.results, strict=True):
            about = {"tool_call_id": call["id"], "name": call["function"]["name"]}
            replies.append({"role": "tool", **about, "content": as_data(result.text)})
            episode["failures"] += [result.failure] if result.failure else []
        if turn.fault:
            text = as_data(f"Error: the call is malformed ({turn.fault}).")
            replies.append({"role": self._dialogue.fault_role, "content": text})
            episode["failures"].append("malformed")
        if feedback.text is not None:
            replies.append({"role": "user", "content": as_data(feedback.text)})
        episode["turn_rewards"] += [] if feedback.reward is None else [feedback.reward]
        episode["error"] = feedback.error
        if feedback.caused_error:
            episode["caused_error"] = True
        if not replies:
            return False
        kept, gap = self._fitted(one, turn.message, replies, is_last or bool(feedback.error))
        self._count_shortened(episode, *([r["content"] for r in some] for some in (replies, kept)))
        episode["turns"] += kept
        if gap is None:
            one.rollout.stopped &= bool(feedback.error)
            return False
        one.extend(Rollout(gap), sampled=False)
        return True

    def _fitted(
        self, one: _Running, message: Mapping[str, Any], replies: list[Any], is_last: bool
    ) -> tuple[list[Any], list[int] | None]:
        """The replies, shortened to fit, and their ids. None if no room is left for a turn."""

        def within(tokens: int) -> list[Any]:
            return [{**r, "content": self._within(r["content"], tokens)} for r in replies]

        def gap(some: list[Any]) -> list[int]:
            return self._dialogue.gap(one.rollout.ids[-1], message, some, one.variables)

        kept = within(self.max_tokens)
        if is_last:
            return kept, None
        # The episode's limit includes the next turn. The prompt's room has already left it out.
        left = self.max_tokens - len(one.rollout.ids)
        next_turn = min(self._codec.settings.completion_limit, left // 2)
        positions = self._codec.prompt_room - len(one.prompt) - len(one.rollout.ids)
        if len(ids := gap(kept)) <= min(left - next_turn, positions):
            return kept, ids
        # Half of the room stays for later turns and their results.
        framing = len(gap([{**reply, "content": ""} for reply in replies]))
        room = min(left - 1, positions) - framing
        tokens = max(room // 2 // len(replies), 1)
        while tokens and room > 0:  # A template may lengthen a result, by escaping it as JSON.
            if len(ids := gap(shorter := within(tokens))) <= framing + room:
                return shorter, ids
            tokens //= 2
        return kept, None

    def _within(self, text: str, tokens: int) -> str:
        return shortened(text, min(tokens, self._result_limit or tokens), self._codec)

    def _count_shortened(self, episode: Episode, given: Sequence[str], kept: Sequence[str]) -> None:
        """A text that holds the mark was already clipped when its call returned."""
        if number := sum(a != b or MARK in a for a, b in zip(given, kept, strict=True)):
            episode["shortened"] = episode.get("shortened", 0) + number
            self._shortened += number

    def _finish(self, everyone: Sequence[_Running]) -> None:
        sound = [one.name for one in everyone if not one.episode["error"]]
        feedback = on_first(lambda: self._sessions.finish(sound))
        for one in everyone:
            episode = one.episode
            last = feedback.get(one.name) or Feedback(error=episode["error"])
            if last.caused_error:
                episode["caused_error"] = True
            if last.error:
                episode["error"], episode["turn_rewards"] = last.error, []
            elif earned := episode["turn_rewards"]:
                earned[-1] += last.reward or 0.0
                episode["reward"] = sum(earned)
            else:
                episode["reward"] = last.reward


def _first_turns(
    generator: Generator, groups: Sequence[Sequence[_Running]], params: SamplingParams
) -> list[Rollout]:
    """A prompt's episodes share one prefill, unless their first observations differ."""
    started = [[one for one in group if not one.episode["error"]] for group in groups]
    alike = [
        group
        for group in started
        if len(group) == params.samples and all(one.prompt == group[0].prompt for one in group)
    ]
    turns: dict[str, Rollout] = {}
    if prompts := [KeyedPrompt(group[0].prompt, group[0].key[:-1]) for group in alike]:
        for group, sampled in zip(alike, generator.generate(prompts, params), strict=True):
            turns |= {one.name: turn for one, turn in zip(group, sampled, strict=True)}
    if others := [one for group in started for one in group if one.name not in turns]:
        prompts = [KeyedPrompt(one.prompt, (*one.key, 1)) for one in others]
        singles = generator.generate(prompts, replace(params, samples=1))
        turns |= {one.name: turn for one, [turn] in zip(others, singles, strict=True)}
    return [turns[one.name] for group in started for one in group]


def _name(key: Sequence[int]) -> str:
    return ".".join(map(str, key))
