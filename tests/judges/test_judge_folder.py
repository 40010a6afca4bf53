import io
import json
from pathlib import Path

import pytest
from PIL import Image
from using import rows

from upweight.data.records import Answer, Picture
from upweight.errors import UserError
from upweight.judges.folder import FolderBackend
from upweight.judges.handoff import Round
from upweight.judges.judge import Meter
from upweight.rewards.judged import judge_reward
from upweight.runtime.cache import Cache
from upweight.settings.judges import JudgeSettings
from upweight.settings.rewards import RewardSettings

ANSWERS = [Answer("q", 'caf\u00e9 good {"id": 1}\u2028'), Answer("q", "bad")]


def score(answers=ANSWERS, options="", timeout=0.01):
    settings = RewardSettings.parse(
        {"reward": f"judge:folder:desk{options}", "judge_timeout": timeout}
    )
    return judge_reward(settings.reward[0], settings, Cache(None), "cpu").score(answers)


def post(answers=ANSWERS, options=""):
    """Ask, give up waiting, and return the latest round."""
    with pytest.raises(UserError, match=r"(has|have) no reply"):
        score(answers, options)
    return max(Path("desk").glob("round-*"))


def lines(entries, separator="\n", **style):
    return separator.join(json.dumps(entry, ensure_ascii=False, **style) for entry in entries)


@pytest.fixture(autouse=True)
def elsewhere(own_cache, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


EDITORS = {
    "bom and crlf": lambda r: lines(r, "\r\n\r\n").encode("utf-8-sig"),
    "utf-16": lambda r: lines(r).encode("utf-16"),
    "windows-1252": lambda r: lines(r).encode("cp1252", "replace"),
    "indented": lambda r: lines(r, indent=2).encode(),
    "an array, reversed": lambda r: json.dumps(r[::-1]).encode(),
    "a change of mind": lambda r: lines([r[0] | {"score": 0}, *r]).encode(),
    "a decimal comma": lambda r: lines([r[0] | {"score": "0,5"}, r[1]]).encode(),
    "curly quotes": lambda r: lines(r).replace('"score"', "\u201cscore\u201d").encode(),
    "trailing commas": lambda r: lines(r).replace("}\n", ",}\n").encode(),
}


@pytest.mark.parametrize("name", ["replies.jsonl", "requests.jsonl"])
@pytest.mark.parametrize("editor", EDITORS)
def test_replies_survive_an_editor(editor, name):
    folder = post()
    first, second = rows(folder / "requests.jsonl")
    (folder / name).write_bytes(EDITORS[editor]([first | {"score": 0.5}, second | {"score": 1}]))
    assert score() == [0.5, 1]


def test_a_reply_can_be_mended_until_the_round_is_whole():
    folder = post()
    first, second = rows(folder / "requests.jsonl")
    (folder / "replies.jsonl").write_text(lines([first | {"score": 0}]))
    post()
    (folder / "replies.jsonl").write_text(lines([first | {"score": 1}, second | {"score": 1}]))
    assert score() == [1, 1]


def test_a_restart_waits_on_the_same_round_and_new_texts_get_a_new_one():
    first = post()
    assert post() == first
    replies = [{"id": row["id"], "score": 1} for row in rows(first / "requests.jsonl")]
    (first / "replies.jsonl").write_text(lines(replies))
    second = post([ANSWERS[0], Answer("q", "new")])
    assert [row["answer"] for row in rows(second / "requests.jsonl")] == ["new"]


def test_a_whole_round_is_kept_and_not_read_again_while_another_is_awaited(spy):
    first = post(ANSWERS[:1])
    second = post()
    (first / "replies.jsonl").write_text(lines([rows(first / "requests.jsonl")[0] | {"score": 1}]))
    reads = spy(Round, "replies")
    with pytest.raises(UserError, match="1 of 2 requests"):
        score(timeout=0.5)
    paths = [call.args[0].path for call in reads]
    assert paths.count(first) == 2 < paths.count(second)  # for its failures, then for its replies
    (first / "replies.jsonl").unlink()
    assert score(ANSWERS[:1]) == [1]


def test_a_torn_line_is_named_and_a_bad_score_is_asked_again(caplog):
    folder = post()
    first, second = (row["id"] for row in rows(folder / "requests.jsonl"))
    torn = f'{{"id": "{first}", "score": 7}}\n{{"id": "{second}", "score": 0'
    (folder / "replies.jsonl").write_text(torn)
    again = post()
    assert "from line 2" in caplog.text
    assert [row["id"] for row in rows(again / "requests.jsonl")] == [first]


def test_the_worker_passes_every_sample_its_image(shell, mock):
    Image.new("RGB", (4, 4), "red").save("a.png")
    images = [Picture("0a", "a.png"), Picture("0b", name="stored features")]
    samples = [Answer("q", text, images=images) for text in ("Good. Bad.", "One. Two.")]
    post(samples, ",sentences=true,rubric=1: low\n5: high")
    Path("a.png").unlink()
    mock.script = lambda call: {"scores": [5, 2]}
    for _ in range(2):
        shell(f"judge desk --judge {mock.url} --judge-model m")
    assert [call.body["messages"][1]["content"][0]["type"] for call in mock.calls] == [
        "image_url"
    ] * 2
    assert (
        score(samples, ",sentences=true,rubric=1: low\n5: high") == [{"sentences": [1, 0.25]}] * 2
    )


def test_a_person_rates_in_the_terminal_and_may_leave(shell, monkeypatch):
    assert "no round" in shell.refused("judge desk")
    post()
    monkeypatch.setattr("sys.stdin", io.StringIO("7\n0,5\n"))
    assert "off the scale" in shell("judge desk")
    monkeypatch.setattr("sys.stdin", io.StringIO("0\n"))
    assert "1 of 2 requests waits." in shell("judge desk")
    assert score() == [0.5, 0]


def test_a_range_sets_the_scale_or_is_refused():
    options = ",rubric=Rate it from 1 to 5 for clarity"
    folder = post(ANSWERS[:1], options)
    [row] = rows(folder / "requests.jsonl")
    (folder / "replies.jsonl").write_text(lines([row | {"score": 4}]))
    assert score(ANSWERS[:1], options) == [0.75]
    with pytest.raises(UserError, match="suggests another scale"):
        score(options=",rubric=Rate it from 1 to 5 smileys")


def test_a_newer_format_is_refused(shell):
    file = post() / "requests.jsonl"
    file.write_text(lines(row | {"format_version": 2} for row in rows(file)), "utf-8")
    assert "Upgrade" in shell.refused("judge desk")


def test_a_newer_reply_folder_or_ledger_is_refused(tmp_path):
    one = Round(post())
    for file in (one.path / "replies.jsonl", Path("desk/judge.json"), Path("ledger.jsonl")):
        file.write_text('{"format_version": 2}')
    with pytest.raises(UserError, match=r"replies\.jsonl was written by a newer"):
        one.replies()
    with pytest.raises(UserError, match=r"judge\.json was written by a newer"):
        FolderBackend(Path("desk"), 1).identity  # noqa: B018
    with pytest.raises(UserError, match=r"ledger\.jsonl was written by a newer"):
        Meter(JudgeSettings(), Path("ledger.jsonl"))
