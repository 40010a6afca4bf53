"""`export --push-to-hub` and the model card. The hub is a mock, and no socket is opened."""

import base64
import json
import shutil
from pathlib import Path

import httpx2
import huggingface_hub
import pytest
from huggingface_hub import ModelCard, constants
from huggingface_hub.utils._http import default_client_factory
from using import snapshot

from upweight.models.storage.model_card import write_model_card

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
    assert hub.files["me/tickets"] == published(trained.model)
    assert "only this machine has" in printed

    hub.files["me/tickets"]["LICENSE"] = b"mine"
    shell(f"export {trained} --merge --out merged --push-to-hub me/tickets")
    assert hub.files["me/tickets"] == published("merged") | {"LICENSE": b"mine"}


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
