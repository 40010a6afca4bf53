"""Training and evaluating a tiny agent, as a user does."""

import os
from pathlib import Path

import chatting
import playing
import pytest
import scenes
import toy
import transformers
from alike import assert_close
from chatting import assistant, user
from launching import launch
from playing import Counter, PaidByTurn
from pytest import approx
from using import rows

import upweight
from upweight.engine.causal import CausalEngine
from upweight.methods.registry import registered
from upweight.run import Run
from upweight.training.learner import PolicyLearner

ONLINE = [n for n, m in registered().items() if isinstance(m.source, upweight.Rollouts)]
PLAY = {"environment": Counter, "max_turns": 4, "max_completion_tokens": 24}
BARE = {"val": "none", "test": "none", "batch_size": 2, "steps": 2}
ROLLOUTS = {"method": "grpo", "samples": 4, "rollout_size": 2}
ON_CPU = {"device": "cpu", "dtype": "float32"}


def trained_items(losses):
    return [item for call in losses for item in call.args[1]]


def text_of(agent, group):
    tokenizer = transformers.AutoTokenizer.from_pretrained(agent)
    return chatting.marked(tokenizer, group.completions[0], group.loss_mask)


@pytest.mark.parametrize("method", ONLINE)
def test_ratios_start_at_1_and_a_result_is_never_a_target(method, agent, tasks, tmp_path, spy):
    losses = spy(PolicyLearner, "loss")
    # Only a rollout's second update compares with the sampler's own log-probs.
    settings = PLAY | BARE | ROLLOUTS | {"method": method, "rollout_epochs": 2, "lr": 1e-12}
    settings |= {"teacher": agent} if method == "distill" else {}
    first, second = toy.updates(toy.train(tmp_path, model=agent, data=tasks, **settings))
    assert first["ratio"] == 1 and second["ratio"] == approx(1, abs=1e-5)
    assert first["sampling_gap"] < 1e-4 and first["grad_norm"] > 0 and first["turns"] > 1.5
    tokenizer = transformers.AutoTokenizer.from_pretrained(agent)
    results = 0
    for item in trained_items(losses):
        for text, trained in chatting.runs(
            tokenizer, item.group.completions[0], item.mask.tolist()
        ):
            assert trained != (text.startswith("\n<tool>") and text.endswith("<end>\n<assistant>"))
            assert not trained or "#<end>" not in text
            results += not trained
        assert not item.advantages[~item.mask].any()
    assert results > 4


def test_a_server_samples_episodes_while_the_last_ones_train(agent, tasks, tmp_path, vllm):
    def counts(environments, completions):
        """The next rollout, which is sampled meanwhile, must leave these environments alone."""
        results = ([turn for turn in turns if turn["content"][:1] == "#"] for turns in completions)
        return [float(e.count == len(own)) for e, own in zip(environments, results, strict=True)]

    server = vllm(model=agent)
    settings = {"generator": server.address, "max_staleness": 1, "reward": counts, "steps": 3}
    settings |= {"max_completion_tokens": 18, "max_turns": 3, "samples": 2}
    run = toy.train(tmp_path, model=agent, data=tasks, **PLAY | BARE | ROLLOUTS | settings)
    updates = toy.updates(run)
    assert [row["reward/counts"] for row in updates] == [1] * 3 and updates[0][
        "sampling_gap"
    ] < 1e-4
    tokenizer = transformers.AutoTokenizer.from_pretrained(agent)
    asked = [tokenizer.decode(body["prompt"]) for body in server.sampled()]
    assert any(text.endswith("<tool>##<end>\n<assistant>") for text in asked)


def test_two_processes_train_as_one_does(agent, tasks, tmp_path, skill_questions, monkeypatch):
    monkeypatch.setattr("upweight.evaluation.skills.QUESTIONS", skill_questions)
    settings = (
        PLAY | BARE | ROLLOUTS | {"model": agent, "data": tasks, "optimizer": "sgd", "lr": 0.05}
    )
    settings |= {"reward": playing.counted, "test": tasks}
    alone, out = toy.train(tmp_path / "alone", **settings), tmp_path / "two"
    assert launch(scenes.train, out, settings) == [str(out)] * 2
    assert_close(Run(out), alone)


def test_the_local_generator_reads_no_prompt_twice(agent, tasks, tmp_path, spy):
    prefills = spy(CausalEngine, "prefill")
    toy.train(tmp_path, model=agent, data=tasks, **PLAY | BARE | ROLLOUTS | {"steps": 1})
    first, *later = (call.args[1] for call in prefills)
    assert list(map(len, first.places)) == [10, 10] and len(later) > 1
    assert all(row.size <= sum(len(places) - 10 for places in row.places) for row in later)


def test_ppo_gets_each_turns_reward_on_its_last_token(agent, tasks, tmp_path, spy):
    losses = spy(PolicyLearner, "loss")
    settings = PLAY | BARE | ROLLOUTS | {"method": "ppo", "environment": PaidByTurn, "steps": 1}
    toy.train(tmp_path, model=agent, data=tasks, reward="environment,weight=2", **settings)
    items = [
        one for one in trained_items(losses) if text_of(agent, one.group).count("<tool>#") == 2
    ]
    assert items
    for item in items:
        earned = [item.token_rewards[end - 1].item() for end in item.group.turn_ends]
        assert earned == [0.5, 0, 2] and item.token_rewards.sum() == 2.5


@pytest.mark.parametrize(
    "settings", [ROLLOUTS, {"method": "a_reg", "rounds": 2, "rollout_size": 3}]
)
def test_a_resumed_run_equals_an_uninterrupted_one(settings, agent, tasks, tmp_path):
    given = PLAY | BARE | settings | {"model": agent, "data": tasks, "steps": 4, "save_every": 1}
    given |= {"environment": PaidByTurn, "lr": 0.01}

    def crash(row):
        if row["step"] == 3:
            raise KeyboardInterrupt

    whole = toy.train(tmp_path / "whole", **given)
    with pytest.raises(KeyboardInterrupt):
        toy.train(tmp_path / "parts", callbacks=[crash], **given)
    parts = upweight.train(out=tmp_path / "parts", resume=True)
    assert all(one.equal(toy.weights(parts)[key]) for key, one in toy.weights(whole).items())
    logs = "sampled.jsonl" if "rounds" in settings else "episodes/000004.jsonl"
    assert rows(parts.path / logs) == rows(whole.path / logs)
    assert all(e.completions[0].episode["turn_rewards"] for e in upweight.read(whole.path / logs))


TRL_STYLE = '''
async def double(x: int) -> int:
    """
    Doubles a number.

    Args:
        x: The number.

    Returns:
        Twice as much.
    """
    return 2 * x


class Ladder:
    def __init__(self):
        self.height = 0

    def reset(self, **kwargs) -> str | None:
        self.height, self.target = 0, kwargs["target"]
        return "q1"

    def up(self) -> list:
        """Climb a rung."""
        self.height += 1
        return [{"type": "text", "text": "#" * self.height}]

    @property
    def costly(self):
        raise AssertionError

    async def get_reward(self) -> float:
        return float(self.height == self.target)


def height(environments, prompts, completions, completion_ids, **kwargs):
    for one, prompt, turns in zip(environments, prompts, completions):
        assert prompt == [{"role": "user", "content": "q1"}]
        assert one.height == sum(t["role"] == "tool" and t["content"][0] == "#" for t in turns)
    return [one.height / 10 for one in environments]
'''


def test_code_written_for_trl_runs_unchanged(agent, shell):
    Path("agent.py").write_text(TRL_STYLE)
    toy.write("rows.jsonl", [{"prompt": [user("")], "target": n % 2} for n in range(6)])
    shell(
        f"train --method grpo --model {agent} --data rows.jsonl --environment agent.py:Ladder "
        "--reward agent.py:height --max-turns 3 --max-completion-tokens 24 --batch-size 2 "
        "--steps 2 --val none --device cpu --dtype float32 --out run"
    )
    for update in toy.updates("run"):
        assert update["reward_failures"] == 0 and update["reward/height"] > 0
        assert update["reward"] == approx(update["reward/environment"] + update["reward/height"])
    assert "Prompts: 4 to train on" in Path("run/train.log").read_text()

    namespace = {}
    exec(TRL_STYLE, namespace)
    stage = playing.Stage(tools="agent.py:double", environment="agent.py:Ladder")
    turn = playing.call("double", '{"x": 4}') + playing.call("up")
    [one] = stage.run(turn, "ok", rows=[{"target": 1}])
    assert playing.replies(one) == ["8", "#"] and one.episode["reward"] == 1
    listed = stage.runner.generated(upweight.Example("go"), one).answer.columns["tools"]
    given = namespace["double"], namespace["Ladder"]().up  # What TRL hands to the template.
    assert listed == list(map(transformers.utils.get_json_schema, given))


def test_a_reward_needs_no_environment_and_rows_no_prompt(agent, tasks, tmp_path):
    def up() -> str:
        return "#"

    def turns(completions):
        return list(map(len, completions))

    class Asks(Counter):
        def reset(self, times):
            super().reset(times)
            return "q0"

    common = PLAY | BARE | ROLLOUTS | {"model": agent, "steps": 1}
    run = toy.train(
        tmp_path / "a", data=tasks, **common | {"environment": None, "tools": up}, reward=turns
    )
    [update] = toy.updates(run)
    assert update["reward"] == approx(update["turns"] + update["calls"])
    run = toy.train(tmp_path / "b", data=[{"times": 1}] * 2, **common | {"environment": Asks})
    assert {row["messages"][0]["content"] for row in rows(run.episodes / "000001.jsonl")} == {"q0"}


def test_a_datas_question_and_answer_reach_the_environment_and_the_reward(agent, tmp_path):
    class Asked(Counter):
        def reset(self, question, times):
            super().reset(times)
            assert question == "q1"

    settings = PLAY | ON_CPU | {"model": agent, "environment": Asked}
    data = [{"question": "q1", "times": 0}]
    out = upweight.generate(data=data, out=tmp_path / "out.jsonl", **settings)
    assert upweight.read(out)[0].completions[0].episode["reward"] is not None
    data = [{"messages": [user("q1"), assistant("ok")], "times": 0}]
    settings |= {"environment": Counter, "reward": "exact_match", "max_turns": 9}
    run = upweight.evaluate(data=data, out=tmp_path / "check", samples=4, **settings)
    assert run.summary["after"]["reward/exact_match"] > 0


def test_auto_takes_an_environment_for_a_reward_only_if_it_gives_one(agent, tasks, logs, shell):
    Path("e.py").write_text("from playing import Counter\nclass Bare:\n    def reset(self): ...")
    line = f"train --model {agent} --out run --dry-run --environment e.py"
    assert "Chose grpo, since there are prompts" in shell(f"{line}:Counter --data {tasks}")
    assert "has only prompts" in shell.refused(f"{line}:Bare --data {tasks}")
    assert "since the data holds scored answers" in shell(f"{line}:Bare --data {logs}")


def test_failing_and_wandering_environments_do_not_end_a_run(agent, tasks, tmp_path, monkeypatch):
    class Unsteady(Counter):
        def reset(self, times, prompt):
            os.chdir(Path(agent).parent)
            super().reset(times)
            if prompt == "q1":
                raise SystemExit

    monkeypatch.chdir(tmp_path)
    settings = PLAY | BARE | ROLLOUTS | {"environment": Unsteady, "rollout_size": 8, "test": tasks}
    run = toy.train("run", model=agent, data=tasks, **settings)
    assert toy.updates(tmp_path / "run")[0]["reward_failures"] == 4
    assert run.summary["after"]["failed"] == 1 / 8 and "reset failed" in run.report.read_text()


@pytest.fixture(scope="module")
def logs(agent, tasks, tmp_path_factory):
    out = tmp_path_factory.mktemp("logs") / "episodes.jsonl"
    return upweight.generate(model=agent, data=tasks, out=out, samples=8, **PLAY | ON_CPU)


def test_saved_episodes_are_messages_that_train_every_turn(agent, logs):
    saved = [row for row in rows(logs) if not row["episode"]["failures"]]
    assert len(rows(logs)) == 64 and {row["reward"] for row in saved} == {0, 1}
    assert len(upweight.read(logs)) == 8
    row = next(row for row in saved if row["reward"] and row["messages"][-1] == assistant("ok"))
    assert row["times"] == 2 and [tool["function"]["name"] for tool in row["tools"]] == ["up"]
    foreign = {key: row[key] for key in ("messages", "reward")}
    tokenizer, turn = transformers.AutoTokenizer.from_pretrained(agent), "«<call>up{}</call><end>»"
    for data, flags in ((row, {}), (foreign, {"environment": Counter})):
        [one] = upweight.tokenize([data], model=agent, method="wbc", **flags)
        assert chatting.marked(tokenizer, one.ids, one.loss_mask).partition("<assistant>")[2] == (
            f"{turn}\n<tool>#<end>\n<assistant>{turn}\n<tool>##<end>\n<assistant>«ok<end>»"
        )


def test_a_table_may_hold_an_episodes_numbers_as_text(logs):
    row = rows(logs)[0]
    row["episode"] |= {"format_version": "1", "reward": "0.5"}
    assert upweight.read([row])[0].completions[0].episode["reward"] == 0.5
    row["episode"]["format_version"] = 2
    with pytest.raises(upweight.UserError, match="Upgrade"):
        upweight.read([row])


def test_an_agent_improves_from_its_logs_alone(agent, logs, tasks, tmp_path):
    settings = {"method": "a_lol", "steps": 8, "lr": 0.005, "val": "none", "test": tasks}
    settings |= {"eval_samples": 8, "eval_temperature": 1, "value_source": "groups"}
    summary = toy.train(tmp_path, model=agent, data=logs, **PLAY | settings).summary
    assert summary["gain"]["low"] > 0
    assert "Prompts: 8 to train on" in (tmp_path / "train.log").read_text()
    assert "8 of the 8 held-out prompts were in the training" in summary["warnings"][0]


def test_a_turn_gets_no_credit_for_what_was_earned_before_it(agent, tmp_path, spy):
    def episode(first, second):
        turns = [
            assistant("a", reward=first),
            user("b"),
            assistant(f"{first}{second}", reward=second),
        ]
        return {"messages": [user("q"), *turns], "episode": True}

    losses = spy(PolicyLearner, "loss")
    data = [episode(*pair) for pair in ((0.5, 0), (0, 0.5), (0.25, 0.25))]
    settings = BARE | {"method": "wbc", "batch_size": 3, "steps": 1, "max_completion_tokens": 9}
    toy.train(tmp_path, model=agent, data=data, **settings)
    found = {
        text_of(agent, one.group).rpartition("«")[2]: [
            one.advantages[e - 1] for e in one.group.turn_ends
        ]
        for one in trained_items(losses)
    }
    assert found == {
        "0.50<end>»": [0.5, 0.25],
        "00.5<end>»": [0.5, 0.75],
        "0.250.25<end>»": [0.5, 0.5],
    }


def test_logs_are_played_again_from_their_first_prompt(agent, tmp_path):
    class Adds(Counter):
        def reset(self, times):
            super().reset(times)
            return "1"

    settings = PLAY | ON_CPU | {"model": agent, "environment": Adds}
    data = [{"prompt": [user("x"), assistant("y"), user("q")], "times": 1, "label": "no"}]
    first = upweight.generate(data=data, out=tmp_path / "first.jsonl", **settings)
    again = upweight.generate(data=first, out=tmp_path / "again.jsonl", **settings)
    assert rows(again) == rows(first) and rows(first)[0]["label"] == "no"
    assert not upweight.read(first)[0].completions[0].rejected
    assert rows(first)[0]["messages"][:3] == [user("x"), assistant("y", weight=0), user("q1")]


def test_evaluate_counts_turns_and_calls_and_shows_whole_episodes(agent, tasks, tmp_path):
    class Breaks(Counter):
        def up(self) -> str:
            if super().up() == "##":
                raise ValueError("<script>")
            return "#"

    settings = PLAY | ON_CPU | {"environment": Breaks, "samples": 4, "reference": agent}
    run = upweight.evaluate(model=agent, data=tasks, out=tmp_path / "out", **settings)
    episodes = rows(run.path / "outputs" / "episodes.jsonl")
    turns = [turn for row in episodes for turn in row["messages"]]
    after = run.summary["after"]
    assert after["turns"] == sum(turn["role"] == "assistant" for turn in turns) / 32
    assert after["calls"] == sum(turn["role"] == "tool" for turn in turns) / 32
    assert after["failed_calls"] == sum(t["content"].startswith("Error") for t in turns) / 32 > 0
    assert after["reward"] == sum(row["reward"] for row in episodes) / 32
    assert run.summary["gain"]["mean"] == 0 and run.summary["prompts"] == 8
    page = run.report.read_text()
    assert (
        "Failed calls" in page and "ValueError: &lt;script&gt;" in page and "<script>" not in page
    )


@pytest.mark.parametrize(
    ("flags", "told"),
    [
        ("--reward r.py:nice --max-turns 2", "--max-turns is for episodes"),
        ("--environment e.py:Bare", "no get_reward"),
        ("--tools e.py:f", "needs a --reward"),
        ("--tools e.py:f --reward r.py:nice", "cannot write"),
        ("--tools e.py:f --reward r.py:nice --beams 2", "beams"),
        ("--tools exits.py:f --reward r.py:nice", "raised SystemExit"),
    ],
)
def test_mistakes_exit_with_their_remedy(flags, told, shell):
    Path("e.py").write_text("class Bare:\n    def reset(self): ...\ndef f(): ...")
    Path("exits.py").write_text("raise SystemExit")
    assert told in shell.refused(
        f"train --method grpo --model tiny --data prompts.jsonl --out run {flags}"
    )


@pytest.mark.parametrize("command", ["train --method grpo", "evaluate", "generate"])
def test_tools_that_a_template_cannot_list_are_not_blamed_on_the_data(command, shell):
    Path("e.py").write_text(
        "class Game:\n    def reset(self): ...\n    def get_reward(self): return 0.0\n"
        '    def move(self):\n        "Moves."'
    )
    told = shell.refused(
        f"{command} --model tiny --data prompts.jsonl --environment e.py:Game --out out.jsonl"
    )
    assert "cannot write" in told and "Choose a model whose template can" in told
    assert "the data" not in told
    if command.startswith("train"):
        assert "public methods are its tools" in told
