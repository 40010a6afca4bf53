"""Someone who knows TRL is told our name for each of its settings."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest

import upweight
from upweight.methods.config import config_class
from upweight.settings.base import flag
from upweight.settings.trl import COUNTERPARTS

TRAIN = "train --model tiny --data logs.jsonl --out run"
GRPO = f"{TRAIN} --method grpo --reward length --dry-run"
OF_EARLIER_VERSIONS = {"max_prompt_length", "max_seq_length", "warmup_ratio"}
OF_EARLIER_VERSIONS |= {"evaluation_strategy", "torch_dtype"}


def test_each_name_is_answered_as_a_flag_a_keyword_and_a_recipe_key(shell):
    Path("trl.yaml").write_text("".join(f"{name}: 1\n" for name in COUNTERPARTS))
    with pytest.raises(upweight.UserError) as error:
        upweight.train(model="tiny", data="logs.jsonl", out="run", **dict.fromkeys(COUNTERPARTS, 1))
    flags = shell.refused(" ".join([TRAIN, *(f"{flag(name)} 1" for name in COUNTERPARTS)]))
    for message in (flags, str(error.value), shell.refused(f"{TRAIN} trl.yaml")):
        lines = message.splitlines()
        for line, (name, (ours, _)) in zip(lines, COUNTERPARTS.items(), strict=True):
            assert name in line.replace("-", "_") and (flag(ours) if ours else "leave it") in line


def test_the_names_are_trls_and_the_advice_is_ours_and_in_the_manual():
    settings = config_class().model_fields
    advised = {flag(ours or "lr") + " " + note for ours, note in COUNTERPARTS.values()}
    assert set(re.findall(r"--[\w-]+", " ".join(advised))) <= {
        *map(flag, settings),
        "--push-to-hub",
    }
    manual = (Path(__file__).parents[2] / "docs/settings.md").read_text("utf-8")
    current = COUNTERPARTS.keys() - OF_EARLIER_VERSIONS
    assert [name for name in current if f"`{name}`" not in manual] == []
    if not (found := find_spec("trl")):
        pytest.skip("TRL is not installed.")
    trl = Path(found.origin).parent
    files = [*trl.glob("trainer/*.py"), *trl.glob("scripts/*.py")]
    files.append(trl.with_name("transformers") / "training_args.py")
    source = "".join(file.read_text("utf-8") for file in files)
    assert current <= {*re.findall(r"^ +(\w+): ", source, re.MULTILINE), "config"}


@pytest.mark.parametrize(
    ("line", "named"),
    [
        (f"{GRPO} --beta 0.04", "--kl-weight"),
        (
            "train --model tiny --data prompts.jsonl --reward length --beta 1 --out run",
            "--kl-weight",
        ),
        ("reward --dataset_name x", "train --method reward_model"),
        (f"{GRPO} --epsilon_high=0.28", "use --clip-high. For cispo"),
        (f"{TRAIN} --stpes 2 --bf16", "--steps?\n--bf16 is TRL's setting: use --dtype"),
        ("train squad-small --data logs.jsonl --out run --set ppo.learning_rate=1", "(--lr)"),
        ("generate --max-completion-length 9", "--max-completion-tokens"),
        ("generate --learning-rate 1", "Unknown option"),
    ],
)
def test_an_error_names_our_setting_if_the_command_has_it(shell, line, named):
    assert named in shell.refused(line)


def test_a_beta_that_happens_to_be_the_default_is_refused_too(shell):
    assert "--kl-weight" in shell.refused(f"{GRPO} --beta 0.1")
    assert "--beta" not in shell(GRPO) + shell(f"{TRAIN} --method dpo --beta 0.1 --dry-run")
