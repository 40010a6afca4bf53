"""Results and observations that are too long. The tokenizer has a token for each character."""

import json

import chatting
import playing
import pytest
from playing import Stage, call, replies

from upweight.sampling.episodes.sessions import closing_environments
from upweight.sampling.episodes.shortening import MARK, shortened


def page(size: int) -> str:
    return "A" + "b" * (size - 2) + "Z"


def crash(size: int) -> str:
    raise ValueError(page(size))


def fetch(size, tool="page"):
    return call(tool, json.dumps({"size": size}))


def test_by_default_the_model_gets_its_next_turns_and_the_cuts_are_counted(caplog):
    stage = Stage(tools=page)
    [one] = stage.run(fetch(5000) + fetch(9), fetch(5000), fetch(5000), "ok")
    first, short, second, third = replies(one)
    assert one.stopped and len(one.ids) <= 1024 and short == page(9)
    for text in (first, second, third):
        assert text.startswith("Abb") and text.endswith("bbZ") and text.count(MARK) == 1
        assert f"<tool>{text}<end>" in stage.marked(one)
    assert one.episode["shortened"] == 3 and "shortened so far: 3" in caplog.text


def test_by_default_a_result_that_leaves_room_for_a_turn_is_whole(caplog):
    [one] = Stage(tools=page).run(fetch(800), "ok")
    assert replies(one) == [page(800)] and "shortened" not in one.episode and not caplog.text


@pytest.mark.parametrize("limit", [1, 10, 22, 50])
def test_the_setting_limits_each_result(limit):
    [one] = Stage(tools=page, max_tool_result_tokens=limit).run(fetch(50) + fetch(51), "ok")
    assert list(map(len, replies(one))) == [limit, limit]
    assert one.episode["shortened"] == (1 if limit == 50 else 2)


def test_the_models_positions_limit_it_too():
    codec = chatting.codec(playing.TEMPLATE)
    codec.prompt_room = 200
    stage = Stage(codec, tools=page)
    [one] = stage.run(fetch(500), "ok")
    assert one.stopped and len(stage.script.asked[1].ids) <= 200


def test_a_template_that_lengthens_results_still_leaves_a_turn():
    template = playing.TEMPLATE.replace("m.content", "m.content | replace('b', 'bbbbbb')")
    [one] = Stage(chatting.codec(template), tools=page).run(fetch(900), "ok")
    assert one.stopped and MARK in replies(one)[0]


@pytest.mark.parametrize("tool", [page, crash])
@pytest.mark.parametrize("turns", [1, 2])
def test_a_huge_result_is_neither_tokenized_nor_stored(tool, turns, monkeypatch):
    stage, sizes = Stage(tools=tool, max_turns=turns), []
    encode = stage.codec.encode_after
    monkeypatch.setattr(
        stage.codec,
        "encode_after",
        lambda a, texts: sizes.extend(map(len, texts)) or encode(a, texts),
    )
    [one] = stage.run(fetch(20_000_000, tool.__name__), "ok")
    assert max(sizes) < 20_000 and len(json.dumps(one.episode)) < 2000
    assert one.stopped == (turns == 2) and one.episode["shortened"] == 1


def test_observations_and_the_users_messages_are_shortened_too(caplog):
    class Talker:
        def reset(self):
            return page(10**6)

        def get_user_message(self, answer):
            return page(10**6) if answer == "a" else None

    stage = Stage(environment=Talker)
    [one] = stage.run("a", "b")
    prompt = stage.codec.tokenizer.decode(one.prompt)
    assert prompt == f"<user>go{one.episode['observation']}<end>\n<assistant>" and MARK in prompt
    assert 500 < len(one.prompt) <= 512 and "is cut" not in caplog.text
    assert one.stopped and MARK in replies(one)[0] and one.episode["shortened"] == 2


def test_the_total_is_told_at_the_end(caplog):
    with closing_environments():
        stage = Stage(tools=page)
        for samples in (4, 1):
            stage.run(fetch(2000), "ok", samples=samples)
        assert "so far: 5" not in caplog.text
    assert "so far: 5" in caplog.text


def test_characters_of_several_tokens_are_not_split():
    codec = chatting.codec()
    text = shortened("é" * 100 + "a" * 1000 + "é" * 100, 61, codec)
    assert set(text.replace(MARK, "")) == {"é"} and 40 < len(codec.tokenizer.encode(text)) <= 61
