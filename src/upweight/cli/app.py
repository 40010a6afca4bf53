"""The program: its list of commands, and how it ends. A command is imported only when it runs."""

import logging
import os
import re
import sys
from collections.abc import Sequence
from functools import partial

from cyclopts import App, CycloptsError, Group, UnknownOptionError

from upweight import __version__
from upweight.errors import OutOfStep, UserError
from upweight.runtime.progress import console, show_messages
from upweight.runtime.terminal import printable
from upweight.settings import trl

_COMMANDS = {
    "demo": "Teach a small chat model to write JSON tickets, in a few minutes.",
    "inspect": "Show how data is read, and what there is to learn from it.",
    "prepare": "Convert a public data set's own files to train, val and test.",
    "score": "Add rewards to a file of answers.",
    "train": "Train a model, and judge whether it got better.",
    "report": "Draw a run's report page, also while it is still training.",
    "chat": "Talk to a model, alone or beside the one that it started from.",
    "generate": "Write a model's answers to a file of prompts, or print its answer to one.",
    "evaluate": "Measure a model's answers, beside those of the model it started from.",
    "compare": "Put runs side by side, with paired intervals.",
    "judge": "Reply to a hand-off folder's requests, with a model or by hand.",
    "correct": "Have a teacher mend generated answers, to fine-tune on.",
    "export": "Copy a run's model, merge its adapter, or push it to the Hugging Face Hub.",
    "serve": "Start a vLLM server for --generator, or print its command.",
}
_COMMON_FLAGS = """

  upweight train --model MODEL --data logs.csv --out runs/first

  --model MODEL       A hub id, a folder or an earlier run.
  --data DATA         Rated answers, pairs, conversations, or prompts alone.
  --out PATH          A new folder, for the model and its report.
  --reward REWARD     Scores new answers: FILE.py:FUNCTION, hf:MODEL, math...
  --method NAME       sft, dpo, kto, grpo, ppo... Default: chosen for the data.
  --steps N           The number of updates. Default: up to 5 --epochs.
  --batch-size N      Answers, pairs or prompts in an update.
  --lr NUMBER         The peak learning rate.
  --lora-rank N       Default: 16. 0 trains all weights.
  --samples N         Answers sampled for each prompt, in grpo and its like.
  --max-completion-tokens N   The longest answer. Default: fits the data.
  --dry-run           Check the settings and data, and estimate the memory.
  --resume            Continue the run in --out.

All flags follow, by topic. Give one of TRL's, and the error names ours."""
_HELP = _COMMANDS | {"train": _COMMANDS["train"] + _COMMON_FLAGS}
_ONE_TEXT_FLAGS = ("--prompt", "--prompt-template", "--system-prompt")
_TEXT_FLAGS = ("--stop", "--add-tokens", *_ONE_TEXT_FLAGS)

log = logging.getLogger(__name__)

_new_app = partial(
    App,
    name="upweight",
    help="Fine-tune language models on rewards, with evidence that they got better.",
    version=__version__,
    help_format="plaintext",
    result_action="return_value",
    group_arguments=Group("Arguments", sort_key=-2),
    group_parameters=Group("Options", sort_key=-1),
)
app = _new_app()
for place, (name, summary) in enumerate(_HELP.items()):
    app.command(f"upweight.cli.commands:{name}", name=name, help=summary, sort_key=place)


def main(arguments: Sequence[str] | None = None) -> None:
    """A user's mistake exits with status 2, and without a traceback."""
    _quiet_libraries()
    console.stderr = False
    show_messages()
    words = _with_text_attached(sys.argv[1:] if arguments is None else arguments)
    try:
        _app_for(words)(words, exit_on_error=False, print_error=False)
    except (UserError, CycloptsError, OSError) as error:
        if isinstance(error, OSError) and not error.filename:
            raise  # Without a file name, the message alone would not show the cause.
        print(f"Error: {printable(_explained(error, words))}", file=sys.stderr)
        sys.exit(2)
    except OutOfStep as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr, flush=True)
        os._exit(1)  # An orderly exit would wait for the other processes.
    except KeyboardInterrupt:
        sys.exit(130)


def _explained(error: Exception, words: Sequence[str]) -> str:
    """The parser stops at the first unknown flag, but a command written for TRL has many."""
    from upweight.methods.registry import BY_TRL_COMMAND

    if words and (method := BY_TRL_COMMAND.get(words[0])):
        return f"{words[0]} is TRL's command: use `upweight train --method {method}`."
    if not isinstance(error, UnknownOptionError):
        return str(error)
    known = {one.field_info.name for one in error.argument_collection}
    flags = (word.partition("=")[0] for word in words if word.startswith("--"))
    unknown = [flag for flag in flags if flag[2:].replace("-", "_") not in known]
    advised = {flag: advice for flag in unknown if (advice := trl.advice(flag, known))}
    first = (error.token.keyword or error.token.value).partition("=")[0]
    return "\n".join([str(error)] * (first not in advised) + [*advised.values()])


def _app_for(words: Sequence[str]) -> App:
    """A user's own --method brings flags of its own."""
    named = re.search(r"(?:^|\0)--method[=\0]([^\0]+\.py:\w+)", "\0".join(words))
    if not named or words[0] != "train":
        return app
    from upweight.cli.commands import train_with_flags_of

    own = _new_app()
    own.command(train_with_flags_of(named[1]), name="train", help=_HELP["train"])
    return own


def _with_text_attached(words: Sequence[str]) -> list[str]:
    """Write `--stop ---` as `--stop=---`, so that a text is never taken for a flag."""
    flag = ""
    attached: list[str] = []
    for word in words:
        if re.fullmatch(r"-h|--[a-z][\w-]*(=.*)?", word, re.DOTALL):
            flag = word
        elif flag in _TEXT_FLAGS:
            if "\\n" in word:
                log.warning(rf"In {flag}, \n is a backslash and an n. For a newline, write $'\n'.")
            if attached[-1] == flag:
                attached.pop()
            word = f"{flag}={word}"
            flag = "" if flag in _ONE_TEXT_FLAGS else flag
        attached.append(word)
    return attached


def _quiet_libraries() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not console.is_terminal:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
