import sys
from types import SimpleNamespace

import pyarrow
import pytest

from upweight.data.reading.dataset import read_dataset
from upweight.data.reading.locations import has_split
from upweight.data.records import Example
from upweight.data.splits import hold_out
from upweight.errors import UserError
from upweight.settings.data import ReadSettings


def fill(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f'{{"prompt": "{name}"}}')
    return folder


def prompts(source, split="train"):
    return [example.prompt for example in read_dataset(source, ReadSettings(), split).examples]


def test_a_folder_gives_its_splits(tmp_path):
    fill(tmp_path, "train.jsonl", "train_scored.jsonl", "dev.json", "extra.jsonl", ".test.jsonl")
    assert prompts(tmp_path) == ["train.jsonl"]
    assert prompts(tmp_path, "val") == ["dev.json"]
    assert prompts(f"{tmp_path}:extra") == prompts(tmp_path, "extra") == ["extra.jsonl"]
    assert [has_split(tmp_path, split) for split in ("val", "test")] == [True, False]
    assert not has_split(tmp_path / "train.jsonl", "train")
    assert not has_split(f"{tmp_path}:extra", "val")
    with pytest.raises(UserError, match=r"no one split named 'test'. Choose from dev.json"):
        prompts(tmp_path, "test")


@pytest.mark.parametrize(
    "names",
    [
        ["data/train-00000-of-00002.jsonl", "data/train-00001-of-00002.jsonl"],
        ["train/a.jsonl", "train/b.jsonl"],
        ["hh_train.jsonl"],
        ["logs.jsonl"],
    ],
)
def test_shards_and_other_names_for_the_training_split(tmp_path, names):
    assert prompts(fill(tmp_path, *names)) == names


@pytest.mark.parametrize(
    "names", [["train.json", "train.jsonl"], ["pos_train.json", "neg_train.json"], ["test.json"]]
)
def test_a_folder_is_never_guessed_at(tmp_path, names):
    with pytest.raises(UserError, match="no one split named 'train'"):
        prompts(fill(tmp_path, *names))


def test_a_colon_may_be_part_of_a_name(tmp_path):
    assert prompts(fill(tmp_path, "12:30.jsonl") / "12:30.jsonl") == ["12:30.jsonl"]


@pytest.fixture
def hub(monkeypatch):
    def splits(name, *configuration):
        if name != "owner/set":
            raise FileNotFoundError(f"no {name} here")
        return ["train", "validation"]

    def load(*arguments, split):
        table = pyarrow.table({"prompt": [" ".join([*arguments, split])]})
        return SimpleNamespace(with_format=lambda _: SimpleNamespace(iter=table.to_batches))

    library = SimpleNamespace(get_dataset_split_names=splits, load_dataset=load)
    monkeypatch.setitem(sys.modules, "datasets", library)


def test_hub_ids(hub):
    assert prompts("owner/set") == ["owner/set train"]
    assert prompts("owner/set/main:val") == ["owner/set main validation"]
    assert has_split("owner/set", "val") and not has_split("owner/set", "test")
    with pytest.raises(UserError, match="could not be loaded from the hub: no owner/other here"):
        prompts("owner/other")


@pytest.mark.parametrize("name", ["logs", "owner/set.csv", "./owner/set"])
def test_a_mistyped_path_is_not_looked_up_on_the_hub(hub, name):
    with pytest.raises(UserError, match="does not exist"):
        prompts(name)


def test_hold_out_keeps_prompts_whole_and_order_intact():
    examples = [Example(f"prompt {n % 20}", columns={"n": n}) for n in range(40)]
    rest, held = hold_out(examples, 5, seed=1)
    chosen = {example.prompt for example in held}
    assert len(chosen) == 5
    assert held == [example for example in examples if example.prompt in chosen]
    assert rest == [example for example in examples if example.prompt not in chosen]
    assert hold_out(examples[::-1], 5, seed=1)[1] == held[::-1]
    assert hold_out(examples, 5, seed=2)[1] != held
    assert hold_out(examples, 0, seed=1) == (examples, [])


def test_prompt_keys_tell_text_from_messages():
    key = Example([{"role": "user", "content": "q"}]).key
    assert key == Example([{"content": "q", "role": "user"}]).key
    assert key != Example(key).key
