"""What tests make other processes do. It stands apart so that those can import it."""

import os
import signal
from itertools import count
from pathlib import Path

import toy

import upweight
from upweight.errors import UserError
from upweight.runtime import processes


def train(out, settings):
    return str(toy.train(out, **settings))


def at_step_two(row):
    assert processes.rank() == 0
    return row["step"] == 2


def command(name, settings):
    return str(getattr(upweight, name)(**settings))


def stop_after(step, number, out, settings):
    """The last process gets a signal after an update."""
    from upweight.training.loop import Loop

    apply = Loop._apply

    def applying(loop, update):
        row = apply(loop, update)
        if loop.state.global_step + 1 == step and processes.rank() == processes.count() - 1:
            signal.raise_signal(number)
        return row

    Loop._apply = applying
    return train(out, settings)


def killed_at(moment, out, settings):
    """Die by SIGKILL at the `moment`th step of a write, leaving a torn file. Else count them."""
    moments = count()

    def mortal(function):
        def call(path, *arguments, **keywords):
            if path.is_relative_to(out) and next(moments) == moment:
                for scratch in filter(Path.is_file, Path(out).rglob("*.partial")):
                    os.truncate(scratch, scratch.stat().st_size // 2)
                signal.raise_signal(signal.SIGKILL)
            return function(path, *arguments, **keywords)

        return call

    for name in ("replace", "unlink", "open"):
        setattr(Path, name, mortal(getattr(Path, name)))
    train(out, settings)
    return next(moments)


def down_on_the_second(completions):
    if processes.rank() == 1 and os.environ.get("OUTAGE"):
        raise UserError("The service is down.")
    return toy.reward(completions)


def outage_after(step, out, settings):
    from upweight.training.loop import Loop

    apply = Loop._apply

    def applying(loop, update):
        if loop.state.global_step + 1 == step:
            os.environ["OUTAGE"] = "1"
        return apply(loop, update)

    Loop._apply = applying
    return train(out, settings)


def held_weights(settings):
    """How many weights this process holds, of how many."""
    from upweight.runtime.shards import local

    with processes.together("cpu"):
        weights = list(upweight.load_policy(**settings).model.parameters())
        return sum(local(w).numel() for w in weights), sum(w.numel() for w in weights)
