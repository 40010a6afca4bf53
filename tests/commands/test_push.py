"""`export --push-to-hub` and the model card. The hub is a mock, and no socket is opened."""

import base64
import json
import shutil
from pathlib import Path

import httpx2
import huggingface_hub
import pytest
import tiny
from huggingface_hub import ModelCard, constants
from huggingface_hub.utils._http import default_client_factory
from using import snapshot

from upweight.models.storage.model_card import write_model_card
from upweight.settings.stored import store_settings, stored_settings, stored_system_prompt

TOKEN = "hf_of_the_mock"


class MockHub:
    """The routes that huggingface_hub uses to upload files without LFS, for the user `me`."""

    def __init__(self):
        self.private, self.files, self.fails_at = {}, {}, None

    def __call__(self, request):
        route = request.url.path.removeprefix("/api/")
        if self.fails_at and self.fails_at in route:
            raise httpx2.ConnectError("no route to the host")
        if request.headers.get("authorization") != f"Bearer {TOKEN}":
            return httpx2.Response(401, json={"error": "Invalid credentials"})
        if route == "repos/create":
            asked = json.loads(request.content)
            name = f"{asked['organization'] or 'me'}/{asked['name']}"
            status = 409 if name in self.private else 200
            self.private.setdefault(name, asked["visibility"] == "private")
            return httpx2.Response(status, json={"url": f"{constants.ENDPOINT}/{name}"})
        if route == "validate-yaml":
            return httpx2.Response(200, json={})
        _, owner, name, *action = route.split("/")
        return httpx2.Response(200, json=self._reply(f"{owner}/{name}", action[:1], request))

    def _reply(self, name, action, request):
        files = self.files.setdefault(name, {})
        if action == ["tree"]:
            return [{"type": "file", "path": path, "size": 1, "oid": "0"} for path in files]
        if action == ["preupload"]:
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            return {"files": [one | mode for one in json.loads(request.content)["files"]]}
        if action == ["commit"]:
            for line in map(json.loads, request.content.splitlines()):
                if line["key"] == "file":
                    files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del files[line["value"]["path"]]
            return {"commitUrl": f"{constants.ENDPOINT}/{name}/commit/1", "commitOid": "1"}
        return {"id": name, "private": self.private[name]}


@pytest.fixture
def hub(monkeypatch):
    mock = MockHub()
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setattr(constants, "ENDPOINT", "https://hub.invalid")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)  # It has a client of its own.
    huggingface_hub.set_client_factory(lambda: httpx2.Client(transport=httpx2.MockTransport(mock)))
    yield mock
    huggingface_hub.set_client_factory(default_client_factory)


def published(folder):
    """All of a model's files but the hashes of its training prompts."""
    files = {path.name: data for path, data in snapshot(folder).items()}
    del files["trained_prompts.json"]
    return files


def test_a_model_is_pushed_whole_and_privately(hub, shell, trained):
    printed = shell(f"export {trained} --push-to-hub tickets")
    assert hub.private == {"me/tickets": True} and "me/tickets, which is private" in printed
    pushed, kept = dict(hub.files["me/tickets"]), published(trained.model)
    named = json.loads(kept.pop("adapter_config.json"))
    del named["base_model_name_or_path"]
    assert json.loads(pushed.pop("adapter_config.json")) == named and pushed == kept
    assert "only this machine has" in printed

    hub.files["me/tickets"]["LICENSE"] = b"mine"
    shell(f"export {trained} --merge --out merged --push-to-hub me/tickets")
    assert hub.files["me/tickets"] == published("merged") | {"LICENSE": b"mine"}


def change(path, **values):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | values))


@pytest.mark.parametrize("flags", ["", "--merge"])
def test_nothing_private_is_pushed(hub, shell, trained, base, flags):
    model = Path(shutil.copytree(trained.model, "mine")).absolute()
    store_settings({"stop": ["/tmp/x"]}, model, system_prompt="SECRET orders")
    change(model / "upweight.json", note="SECRET")
    change(model / "tokenizer_config.json", merges_file=f"{base}/merges.txt")
    with (model / "README.md").open("a") as card:
        card.write(f"From {model}/logs.csv, for /v1/models and https://example.org/tmp/a.\n")
    shutil.copytree(model, "critic")
    shutil.move("critic", model / "critic")
    Path("private").mkdir()
    for name in ("mine/.env", "mine/notes.json", "mine/critic/.env", "private/config.json"):
        Path(name).write_text('{"key": "SECRET"}')
    (model / "linked.txt").symlink_to(Path("private/config.json").absolute())
    (model / "linked").symlink_to(Path("private").absolute())
    (model / "dangling").symlink_to("nowhere")

    printed = shell(f"export mine {flags} --out kept --push-to-hub me/a")
    files = hub.files["me/a"]
    for private in ("SECRET", base, str(Path.cwd())):
        assert not [name for name, data in files.items() if private.encode() in data]
    assert {"tokenizer.json", "critic/adapter_model.safetensors"} <= files.keys()
    assert b"From logs.csv, for /v1/models and https://example.org/tmp/a." in files["README.md"]
    assert json.loads(files["upweight.json"])["settings"]["stop"] == ["/tmp/x"]
    assert "Not pushed: the system prompt, " in printed and "critic/.env" in printed
    assert stored_system_prompt("kept") == "SECRET orders" and not Path("kept/linked").exists()

    for name, data in files.items():
        Path("fetched", name).parent.mkdir(exist_ok=True)
        Path("fetched", name).write_bytes(data)
    groups, options = tiny.groups((3, 2)), {} if flags else {"base_model": base}
    fetched = tiny.policy("fetched", **options).logprobs(groups)
    tiny.assert_close(fetched, tiny.policy(model).logprobs(groups))


def test_a_card_by_peft_and_image_features_lose_their_paths(hub, shell):
    policy = tiny.policy(tiny.save(Path("t5").absolute(), "t5"), {"lora_rank": 2})
    policy.model.save_pretrained("adapter")
    store_settings({"image_features": tiny.save_vision("eye"), "chat": False}, Path("adapter"))
    assert str(Path.cwd()) in Path("adapter/README.md").read_text()
    assert str(Path.cwd()) in stored_settings("adapter")["image_features"]
    assert "must give --image-features" in shell("export adapter --push-to-hub me/a")
    assert not any(str(Path.cwd()).encode() in data for data in hub.files["me/a"].values())
    assert ModelCard(hub.files["me/a"]["README.md"].decode()).data.base_model is None


@pytest.mark.parametrize("flags", ["", "--merge"])
def test_a_link_under_one_of_the_models_names_is_refused(hub, shell, trained, flags):
    shutil.copytree(trained.model, "mine")
    Path("mine/README.md").unlink()
    Path("mine/README.md").symlink_to(Path("r.py").absolute())
    assert "outside the model" in shell.refused(f"export mine {flags} --push-to-hub me/a")
    assert not hub.private


def test_the_links_of_the_hubs_cache_are_followed(hub, shell, base):
    snapshot_folder = Path("cache/models--a--b/snapshots/1")
    snapshot_folder.mkdir(parents=True)
    for file in Path(shutil.copytree(base, "cache/models--a--b/blobs")).iterdir():
        (snapshot_folder / file.name).symlink_to(f"../../blobs/{file.name}")
    shell(f"export {snapshot_folder} --push-to-hub me/a")
    assert hub.files["me/a"]["model.safetensors"] == Path(base, "model.safetensors").read_bytes()


def test_nothing_becomes_public_unasked(hub, shell, trained):
    hub.private["me/open"] = False
    assert "is public" in shell.refused(f"export {trained} --push-to-hub me/open")
    assert not hub.files["me/open"]
    shell(f"export {trained} --push-to-hub me/open --public")
    shell(f"export {trained} --push-to-hub me/new --public")
    assert hub.files["me/open"] and hub.private == {"me/open": False, "me/new": False}


def test_a_failed_push_is_explained_and_loses_nothing(hub, shell, trained, monkeypatch):
    push = f"export {trained} --out kept --push-to-hub"
    assert "Check the name" in shell.refused(f"{push} me/a/b")
    hub.fails_at = "commit"
    assert "no route to the host" in shell.refused(f"{push} me/a")
    assert Path("kept/adapter_model.safetensors").is_file()
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    assert "hf auth login" in shell.refused("export kept --push-to-hub me/a")
    assert "--out is required" in shell.refused("export kept")


def test_the_verdict_and_the_owners_edits_follow_the_model(shell, trained):
    shutil.copytree(trained.model, "adapter")
    card = ModelCard.load("adapter/README.md")
    card.data.license = "mit"
    card.save("adapter/README.md")
    shell("export adapter --merge --dtype bfloat16 --out merged")
    card = ModelCard.load("merged/README.md")
    assert (card.data.license, card.data.library_name) == ("mit", "transformers")
    for said in (trained.summary["verdict"], *trained.summary["warnings"], "into bfloat16"):
        assert said in card.text
    assert "PEFT" not in card.text and str(trained.path.parent) not in card.text


def test_quoted_text_is_no_markup_in_a_card(tmp_path):
    write_model_card(tmp_path, "owner/base", {"seed": 1}, ["It said <img src=x>\n\n# ![a](b)"])
    card = ModelCard.load(tmp_path / "README.md")
    assert r"It said \<img src=x> # !\[a](b)" in card.text and card.data.base_model == "owner/base"
