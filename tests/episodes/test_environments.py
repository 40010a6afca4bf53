"""Which of an environment's members are tools, when it is closed, and whose fault a failure is."""

import functools
import signal
import sqlite3
from contextlib import nullcontext

import pytest
from playing import Stage, call, replies

import upweight
from upweight.sampling.episodes.sessions import closing_environments
from upweight.sampling.episodes.toolset import Toolset
from upweight.settings.episodes import EpisodeSettings


def greet(name: str, word: str) -> str:
    """Greet.

    Args:
        name: Whom.
        word: How.
    """
    return f"{word} {name}"


class Decorated:
    def __init__(self, function):
        functools.update_wrapper(self, function)

    def __get__(self, instance, kind):
        return functools.partial(self, instance) if instance else self

    def __call__(self, *given, **named):
        return self.__wrapped__(*given, **named)


class Wrapped:
    @classmethod
    def reset(cls, word):
        cls._word = word

    def _say(self, name: str, word: str = "hi") -> str:
        return greet(name, word)

    def _hi(self, name: str) -> str:
        return greet(name, self._word)

    cached = functools.cache(_hi)
    of_class = classmethod(_hi)
    cached_of_class = classmethod(functools.cache(_hi))
    decorated = Decorated(_hi)
    part = functools.partialmethod(_say, word="hi")
    static = staticmethod(functools.partial(greet, word="hi"))

    Error, size, convert = KeyError, 3, int
    state = property(lambda self: 1 / 0)
    table = functools.cached_property(lambda self: 1 / 0)


def arguments(**settings):
    schemas = (one["function"] for one in Toolset.load(EpisodeSettings.parse(settings)).schemas)
    return {one["name"]: list(one["parameters"]["properties"]) for one in schemas}


def test_wrapped_methods_are_tools_and_other_members_are_not():
    names = ["cached", "cached_of_class", "decorated", "of_class", "part", "static"]
    assert arguments(environment=Wrapped) == {name: ["name"] for name in names}
    stage = Stage(environment=Wrapped)
    for name in names:
        [one] = stage.run(call(name, '{"name": "Al"}'), "ok", rows=[{"word": "hi"}])
        assert replies(one) == ["hi Al"]


def test_a_cached_function_is_a_tool():
    assert arguments(tools=functools.cache(greet)) == {"greet": ["name", "word"]}


def test_the_model_neither_sees_nor_sets_a_partials_keywords():
    tool = functools.partial(greet, word="hi")
    assert arguments(tools=tool) == {"greet": ["name"]}
    turns = call("greet", '{"name": "Al"}'), call("greet", '{"name": "Al", "word": "no"}')
    [one] = Stage(tools=tool).run(*turns, "ok")
    assert replies(one)[0] == "hi Al" and one.episode["failures"] == ["exception"]


@pytest.fixture
def database():
    class Database:
        made, closed = [], []

        def __init__(self):
            self._handle = sqlite3.connect(":memory:")  # Only its own thread can close it.
            self.made.append(self)

        def reset(self, fault=None):
            self._fault = fault

        def get_reward(self):
            if self._fault:
                raise self._fault
            return 1

        def close(self):
            self._handle.close()
            self.closed.append(self)

    return Database


@pytest.mark.parametrize("error", [None, ValueError, KeyboardInterrupt])
def test_every_instance_is_closed_once_however_the_work_ends(error, database):
    with pytest.raises(error) if error else nullcontext(), closing_environments():
        stage = Stage(environment=database)
        stage.run("ok", samples=3)
        stage.runner.release = lambda groups: None  # As if the work ended before the scoring.
        stage.run("ok", samples=2)
        assert not database.closed and arguments(environment=database) == {}
        if error:
            raise error
    assert len(database.closed) == 3 and set(database.closed) == set(database.made)


def test_sigterm_closes_them_too(database):
    with pytest.raises(KeyboardInterrupt), closing_environments():
        Stage(environment=database).run("ok")
        assert callable(signal.getsignal(signal.SIGTERM))  # Or the next line would end the tests.
        signal.raise_signal(signal.SIGTERM)
    assert len(database.closed) == 1 and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_files_in_two_folders_each_import_their_own_neighbour(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "neighbour.py").write_text(f"WORD = {name!r}")
        source = f"from neighbour import WORD\ndef {name}() -> str:\n    return WORD"
        (tmp_path / name / "tool.py").write_text(source)
    settings = EpisodeSettings.parse({"tools": [f"{tmp_path}/{n}/tool.py:{n}" for n in "ab"]})
    first, again = (Toolset.load(settings).functions for _ in range(2))
    assert [tool() for tool in first.values()] == ["a", "b"] and first == again


def test_one_that_is_discarded_is_closed_before_another_replaces_it(database):
    stage = Stage(environment=database)
    for _ in range(3):
        stage.run("ok", rows=[{"fault": KeyError()}])
    assert database.closed == database.made[:2]


def test_an_async_close_and_the_instance_that_showed_what_a_function_makes(database):
    class Remote(database):
        async def close(self):
            self.closed.append(self)

    with closing_environments():
        Stage(environment=lambda: Remote()).run("ok")
    assert len(database.made) == 2 and database.closed == database.made


def test_a_close_that_fails_is_told_and_stops_nothing(database, caplog):
    class Stuck(database):
        def close(self):
            super().close()
            raise OSError("busy")

    with closing_environments():
        Stage(environment=Stuck).run("ok", samples=2)
    assert len(database.closed) == 2 and "close failed (OSError: busy). Failures: 2" in caplog.text


def test_a_close_with_arguments_is_a_tool(database):
    class Desk(database):
        def close(self, ticket: int = 0) -> None:
            self.closed.append(ticket)

    with closing_environments():
        Stage(environment=Desk).run(call("close", '{"ticket": 7}'), "ok")
    assert database.closed == [7]


def test_only_a_failure_after_the_model_acted_and_without_an_outage_is_its_fault(database):
    rows = [{"fault": KeyError()}, {"fault": ConnectionRefusedError()}, {}]
    broken, down, sound = (one.episode for one in Stage(environment=database).run("a", rows=rows))
    assert broken["caused_error"] and down["error"] and not sound["error"]
    assert "caused_error" not in down | sound

    class Picky:
        def reset(self, size):
            1 / size

    unstarted, _ = Stage(environment=Picky).run("a", rows=[{"size": 0}, {"size": 1}])
    assert unstarted.episode["error"] and "caused_error" not in unstarted.episode


@pytest.mark.parametrize("command", ["generate", "evaluate", "train"])
def test_each_command_closes_its_environments(command, database, agent, tasks, tmp_path):
    settings = {"model": agent, "data": tasks, "max_turns": 2, "max_completion_tokens": 4}
    if command == "train":
        settings |= {"method": "grpo", "steps": 1, "samples": 2, "batch_size": 2}
    getattr(upweight, command)(environment=database, out=tmp_path / "out.jsonl", **settings)
    assert database.made and sorted(map(id, database.closed)) == sorted(map(id, database.made))


def test_reset_gets_every_column_but_one_that_is_named_as_its_receiver():
    class Echo:
        def reset(self, **row):
            return ",".join(sorted(row))

    [one] = Stage(environment=Echo).run("ok", rows=[{"self": 1, "cls": 2}])
    assert one.episode["observation"] == "cls,prompt"


def test_a_key_in_an_error_is_neither_stored_nor_logged(monkeypatch, caplog):
    monkeypatch.setenv("SHOP_API_KEY", key := "sk-made-up-0123456789")

    def fail() -> str:
        raise OSError(f"key={key}")

    [one] = Stage(tools=fail).run(call("fail"), "ok")
    assert all("key=" in text and key not in text for text in [*replies(one), caplog.text])
