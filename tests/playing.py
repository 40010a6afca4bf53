"""A chat template with tools, models that use it, and a generator that follows a script."""

from dataclasses import dataclass, field
from itertools import cycle

import chatting
import torch
import transformers
from chatting import assistant, user

from upweight.data.records import Example
from upweight.engine.sampler import Rollout, SamplingParams
from upweight.sampling.episodes.runner import EpisodeRunner
from upweight.settings.episodes import EpisodeSettings

TEMPLATE = (
    "{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}"
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% for c in m.tool_calls %}"
    "<call>{{ c.function.name }}{{ c.function.arguments | tojson }}</call>{% endfor %}<end>\n"
    "{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)


def call(name, arguments="{}"):
    return f"<call>{name}{arguments}</call>"


class Counter:
    """Wants `up` to be called as often as the row says."""

    def reset(self, times, **row):
        self.times, self.count = times, 0

    def up(self) -> str:
        """Count."""
        self.count += 1
        return "#" * self.count

    def get_reward(self):
        return float(self.count == self.times)


class PaidByTurn(Counter):
    def get_turn_reward(self):
        return 0.25 * (self.count == 1)


def counted(environments):
    return [one.count / 8 for one in environments]


def tasks(count=8):
    return [{"prompt": f"q{number}", "times": 2} for number in range(count)]


def save_agent(folder):
    """A tiny Llama that has learnt to call `up` from none to three times, and then to answer."""
    chatting.save(folder, TEMPLATE)
    tokenizer = chatting.characters(TEMPLATE)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    function = {"name": "up", "arguments": {}}
    texts = []
    for task, times in zip(tasks(), cycle(range(4))):
        turns = [user(task["prompt"])]
        for count in range(1, times + 1):
            turns += [assistant(tool_calls=[{"function": function}])]
            turns += [{"role": "tool", "content": "#" * count}]
        tools = [{"function": function}]
        texts.append(
            tokenizer.apply_chat_template([*turns, assistant("ok")], tools=tools, tokenize=False)
        )
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    ids, digit = batch["input_ids"], texts[0].index("0") - len("<user>") + 1
    optimizer, draws = torch.optim.Adam(model.parameters(), 0.01), torch.Generator().manual_seed(0)
    for _ in range(90):
        ids[:, digit] = ids[torch.randperm(len(ids), generator=draws), digit]  # It tells nothing.
        model(ids, labels=ids.where(batch["attention_mask"].bool(), -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    return str(folder)


@dataclass
class Script:
    """A generator whose every episode says these turns, each followed by the end token."""

    codec: object
    turns: list
    asked: list = field(default_factory=list)

    def for_turns(self):
        return self

    def generate(self, prompts, params):
        self.asked += prompts
        return [[self._turn(one.ids, params) for _ in range(params.samples)] for one in prompts]

    def _turn(self, prompt, params):
        tokenizer = self.codec.tokenizer
        said = self.turns[tokenizer.convert_ids_to_tokens(prompt).count("<assistant>") - 1]
        ids = tokenizer.encode(said + "<end>") if isinstance(said, str) else list(said)
        kept = ids[: params.max_tokens]
        return Rollout(kept, [-1.0] * len(kept), [1.0] * len(kept), stopped=kept == ids)


class Stage:
    """Runs scripted episodes."""

    def __init__(self, codec=None, **settings):
        self.codec = codec or chatting.codec(TEMPLATE)
        self.runner = EpisodeRunner(EpisodeSettings.parse(settings), self.codec)

    def run(self, *turns, rows=({},), samples=1):
        self.script = Script(self.codec, turns)
        examples = [Example("go", (), row) for row in rows]
        keys, params = [[n] for n in range(len(rows))], SamplingParams(100, samples=samples)
        groups = self.runner.run(self.script, examples, keys, params)
        self.runner.release(groups)
        return [one for group in groups for one in group]

    def marked(self, rollout):
        return chatting.marked(self.codec.tokenizer, rollout.ids, rollout.loss_mask)


def replies(rollout):
    return [turn["content"] for turn in rollout.episode["turns"] if turn["role"] != "assistant"]
