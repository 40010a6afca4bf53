"""What a run shows and keeps while it trains."""

import io
import logging
import re
import subprocess
import sys
from html import unescape
from pathlib import Path

import pytest
import toy
from rich.cells import cell_len
from rich.console import Console
from using import base, rows, shell, snapshot, trained  # noqa: F401

import upweight
from upweight.evaluation.records import Output
from upweight.runtime import progress
from upweight.trainer_state import TrainerState
from upweight.training import display
from upweight.training.trackers import Trackers

TRICKY = "[red]a[/x] \x1b[2J <b>|**c**\r\nWarning: 日本"
SAMPLES = [
    *(Output("same", text, 1.0) for text in "xy"),
    Output("differs", "middling", 0.5),
    Output("differs", "unscored", None),
    Output("differs", TRICKY, 0.25, {"nice": 0.25}),
    Output("differs", "finest", 0.75),
]
ROW = {"step": 10, "loss": 0.5, "reward": 0.625, "kl": 1.5, "length": 12.0}
GRPO = {"method": "grpo", "samples": 3, "batch_size": 2, "val": "none", "test": "none", "lr": 0.01}


def watch(*shown):
    """Ten of forty updates are made, in a minute."""
    with display.Display(TrainerState(10, 40, seconds=60)) as screen:
        screen.count(900, 2)
        for row, samples in shown:
            screen.show(row, samples)


def test_without_a_terminal_lines_are_plain_and_few(caplog, monkeypatch):
    caplog.set_level(logging.INFO, "upweight")
    watch((ROW, SAMPLES), (ROW, SAMPLES))
    line, sample = caplog.messages
    assert line == (
        "Update 10 of 40: loss 0.500, reward 0.625, KL 1.50, length 12.0, tokens/s 450, "
        "time left 3 min 0 s."
    )
    assert [" ".join(line.split()) for line in sample.splitlines()] == [
        "Sampled at update 10:",
        "prompt differs",
        "best 0.750 finest",
        r"worst 0.250 [red]a[/x] \x1b[2J <b>|**c** Warning: 日本",
    ]
    monkeypatch.setattr(display, "LINE_SECONDS", 0)
    watch((ROW, ()), ({"val/reward": 0.25}, ()), ({"loss": 2.0}, ()))
    assert "loss 2.00, reward 0.625, val reward 0.250, KL 1.50" in caplog.messages[-1]


@pytest.mark.parametrize(("width", "encoding"), [(120, "utf-8"), (36, "utf-8"), (80, "ascii")])
def test_a_terminal_of_any_width_shows_every_figure_and_samples_as_text(
    width, encoding, caplog, monkeypatch
):
    caplog.set_level(logging.INFO, "upweight")
    file = io.TextIOWrapper(io.BytesIO(), encoding)
    terminal = Console(file=file, force_terminal=True, force_interactive=True, width=width)
    for module in (display, progress):
        monkeypatch.setattr(module, "console", terminal)
    watch((ROW, SAMPLES))
    file.seek(0)
    written = file.read()
    assert "\x1b[2J" not in written
    lines = re.sub(
        r"\x1b\[[?\d;]*[a-zA-Z]", "\n", re.sub(r"\x1b\[[\d;]*m", "", written)
    ).splitlines()
    assert max(map(cell_len, lines)) <= width
    for part in ("loss 0.500", "reward 0.625", "KL 1.50", "length 12.0", "tokens/s 450"):
        assert any(part in line for line in lines)
    assert "3 min 0 s" in written and "[red]a[/x]" in written and r"\x1b[2J" in written
    assert not caplog.messages


@pytest.mark.parametrize("with_tables", [True, False])
def test_tensorboard_shows_samples_as_a_table_of_text_only_if_asked(with_tables, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.plugin_util import markdown_to_safe_html

    trackers = Trackers(tmp_path, ["tensorboard"], with_tables)
    trackers.start({})
    trackers.log(ROW | {"sample": "private"}, SAMPLES)
    trackers.finish()
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert events.Tags()["tensors"] == ["rollouts/text_summary"] * with_tables
    if with_tables:
        [event] = events.Tensors("rollouts/text_summary")
        page = markdown_to_safe_html(event.tensor_proto.string_val[0].decode())
        cells = [unescape(cell) for cell in re.findall("<td>(.*?)</td>", page)]
        assert event.step == 10 and len(cells) == 4 * len(SAMPLES) and "<b>" not in page
        text = r"[red]a[/x] \x1b[2J <b>|**c**\r<br>Warning: 日本"
        assert cells[16:20] == ["differs", text, "0.25", "0.25"]


def test_a_tracker_that_logs_through_accelerate_starts_in_a_lone_process(tmp_path, monkeypatch):
    """As wandb's does."""
    from accelerate import PartialState, tracking

    def start(self):
        tracking.logger.debug("Started")
        started.append(self.run_name)

    started, state = [], dict(PartialState._shared_state)
    monkeypatch.setattr(tracking.WandBTracker, "start", start)
    monkeypatch.setattr(tracking.WandBTracker, "store_init_configuration", lambda *_: None)
    PartialState._reset_state()
    Trackers(tmp_path, ["wandb"]).start({})
    PartialState._shared_state.update(state)
    assert started == ["upweight"]


def test_wandb_gets_the_users_project_and_one_id_for_each_run(tmp_path, monkeypatch):
    from accelerate.tracking import WandBTracker

    started = []
    monkeypatch.setenv("WANDB_PROJECT", "shop")
    monkeypatch.setattr(WandBTracker, "start", lambda self: started.append(self))
    monkeypatch.setattr(WandBTracker, "store_init_configuration", lambda *_: None)
    for name in ("one", "one", "other"):
        Trackers(tmp_path / name, ["wandb"]).start({})
    first, resumed, other = (tracker.init_kwargs["id"] for tracker in started)
    assert first == resumed != other
    assert {tracker.run_name for tracker in started} == {"shop"}


@pytest.mark.parametrize("settings", [GRPO, GRPO | {"method": "a_reg", "rounds": 2}])
def test_kept_rollouts_are_logs_that_match_the_metrics(settings, gpt2, tmp_path, spy):
    def unless_first(completions):
        return [None, *toy.reward(completions[1:])]

    logged = spy(Trackers, "log")
    prompts = [row | {"id": number} for number, row in enumerate(toy.prompts(4))]
    given = {"model": gpt2, "data": toy.write(tmp_path / "p.jsonl", prompts), "steps": 2}
    given |= {"reward": unless_first, "max_reward_failures": 0.5, "rollout_size": 2}
    run = toy.train(tmp_path / "run", keep_rollouts=True, **given, **settings)

    files = sorted(run.rollouts.iterdir())
    for number, (file, update, call) in enumerate(zip(files, run.metrics, logged, strict=True), 1):
        failed, *scored = kept = rows(file)
        assert len(kept) == 6 and failed["reward"] is None
        assert sum(row["reward"] for row in scored) / 5 == pytest.approx(update["reward"])
        assert [row["completion"] for row in kept] == [one.completion for one in call.args[2]]
        for row in scored:
            assert row["reward"] == toy.niceness(row["completion"])
            assert row["reward_components"] == {"unless_first": row["reward"]}
            assert (row["prompt"], row["rollout"]) == (prompts[row["id"]]["prompt"], number)
    read = [one.reward for e in upweight.read(run.rollouts) for one in e.completions]
    assert read == [row["reward"] for file in files for row in rows(file)]


def stop_at(step):
    def crash(row):
        if row["step"] == step and "loss" in row:
            raise KeyboardInterrupt

    return crash


@pytest.mark.parametrize("staleness", [0, 1])
def test_a_resumed_run_keeps_each_rollout_once(staleness, gpt2, toy_prompts, tmp_path):
    given = GRPO | {"model": gpt2, "data": toy_prompts, "reward": toy.reward, "steps": 6}
    given |= {"keep_rollouts": True, "save_every": 2, "max_staleness": staleness}
    whole = toy.train(tmp_path / "whole", callbacks=[lambda row: row["step"] == 3], **given)
    with pytest.raises(KeyboardInterrupt):
        toy.train(tmp_path / "parts", callbacks=[stop_at(4)], **given)
    (tmp_path / "parts/rollouts/notes.jsonl").write_text("mine")
    parts = upweight.train(out=tmp_path / "parts", resume=True, callbacks=[lambda row: True])
    kept = [{p.name: data for p, data in snapshot(run.rollouts).items()} for run in (whole, parts)]
    assert len(kept[0]) == 3 + staleness and kept[1] == kept[0] | {"notes.jsonl": b"mine"}


def test_a_run_that_is_going_has_a_page_and_ends_with_its_own(shell):  # noqa: F811
    pages = []

    def look(row):
        if row["step"] == 0:
            assert "no update yet" in shell.refused("report run")
        if row["step"] == 3 and "loss" in row:
            written = Path("run/metrics.jsonl").read_bytes()
            Path("run/metrics.jsonl").write_bytes(written + b'{"step": 4, "lo')
            before = snapshot("run")
            assert "update 3 of 4" in shell("report run")
            after = snapshot("run")
            pages.append(after.pop(Path("run/report.html")).decode())
            del after[Path("run/train.log")]  # This is the run's own process, whose log it copies.
            assert after.keys() < before.keys() and after.items() <= before.items()
            Path("run/metrics.jsonl").write_bytes(written)

    given = {"model": "tiny", "data": "logs.jsonl", "reward": "r.py:nice", "method": "wbc"}
    run = toy.train("run", steps=4, eval_every=2, callbacks=[look], **given)
    assert not run.rollouts.exists()
    [page] = pages
    for part in ("No verdict yet", "update 3 of 4", "last at update 2", "Gradient norm"):
        assert part in page
    assert "Max steps" not in page
    final = run.report.read_text()
    assert "No verdict yet" not in final
    run.report.unlink()
    assert run.summary["verdict"] in shell("report run") and run.report.read_text() == final


def test_a_report_names_the_runs_in_a_folder_and_needs_no_torch(shell, trained):  # noqa: F811
    assert trained.path.name in shell.refused(f"report {trained.path.parent}")
    assert "holds no run" in shell.refused("report nowhere")
    code = "import sys, upweight.commands.report; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
