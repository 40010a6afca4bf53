"""An interrupted `generate` or `evaluate` does not play its finished episodes again."""

from pathlib import Path

import pytest
from playing import Counter
from using import rows

import upweight
from upweight.sampling.episodes.runner import EpisodeRunner


@pytest.mark.parametrize(
    ("command", "answers"), [(upweight.generate, ""), (upweight.evaluate, "outputs/after.jsonl")]
)
def test_it_goes_on(command, answers, agent, tasks, tmp_path, monkeypatch):
    run, played, stop_after = EpisodeRunner.run, [], 2

    def counting(self, generator, examples, *arguments):
        if len(played) == stop_after:
            raise KeyboardInterrupt
        played.append(len(examples))
        return run(self, generator, examples, *arguments)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(EpisodeRunner, "run", counting)
    monkeypatch.setattr("upweight.sampling.episodes.answers._AT_ONCE_ON_A_CPU", 6)
    given = {"model": agent, "data": tasks, "environment": Counter, "device": "cpu"}
    given |= {"samples": 2, "max_turns": 4, "max_completion_tokens": 24}
    with pytest.raises(KeyboardInterrupt):
        command(out="twice.jsonl", **given)
    stop_after = None
    command(out="twice.jsonl", **given)
    assert played[:2] == [3, 3] and sum(played) == len(rows(tasks))
    command(out="once.jsonl", **given)
    assert rows(Path("twice.jsonl", answers)) == rows(Path("once.jsonl", answers))
