"""Every method trains both kinds of model on images, and the image is what they learn from."""

import colours
import pytest
import tiny
import toy

import upweight
from upweight.errors import UserError
from upweight.methods.registry import registered


@pytest.fixture(scope="module", params=["fusion", "vlm"])
def seeing(request, t5, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "vlm":
        return {"model": tiny.save_vlm(folder, "llava")}
    return {"model": t5, "image_features": tiny.save_vision(folder)}


@pytest.mark.parametrize("method", sorted(registered().keys() - {"reward_model"}))
def test_every_policy_method_trains_on_images(seeing, method, tmp_path):
    settings = {"data": colours.logs(tmp_path, 8), "val": "none", "test": "none", "steps": 2}
    if isinstance(registered()[method].source, upweight.Rollouts):
        settings |= {"reward": toy.reward, "batch_size": 4, "samples": 4, "mask_truncated": False}
    settings |= {"teacher": seeing["model"]} if method == "distill" else {}
    run = toy.train(tmp_path / "run", method=method, **seeing, **settings)
    assert [row["grad_norm"] > 0 for row in toy.updates(run)] == [True, True]


def test_the_answer_is_learnt_from_the_image_and_lost_when_images_are_shuffled(seeing, tmp_path):
    train = toy.write(tmp_path / "train.jsonl", colours.rows(tmp_path, 32))
    settings = {"method": "nll", "lora_rank": 0, "lr": 0.005, "steps": 80, "batch_size": 8}
    run = toy.train(tmp_path / "run", data=train, val="none", test="none", **seeing, **settings)

    def accuracy(name, rows):
        data = toy.write(tmp_path / f"{name}.jsonl", rows)
        options = {"reward": "exact_match", "reference": "none", "dtype": "float32"}
        found = upweight.evaluate(model=run, data=data, out=tmp_path / name, **options)
        return found.summary["after"]["reward"]

    unseen = colours.rows(tmp_path, 80, seed=1)
    assert accuracy("true", unseen) > 0.95
    assert accuracy("shuffled", colours.shuffled(unseen)) == pytest.approx(0.25, abs=0.12)


@pytest.mark.parametrize("content", [None, b"not a picture"], ids=["missing", "broken"])
def test_a_bad_image_names_its_row(seeing, content, tmp_path):
    rows = colours.rows(tmp_path, 4)
    rows[2]["image"] = str(tmp_path / "bad.png")
    if content:
        (tmp_path / "bad.png").write_bytes(content)
    data = toy.write(tmp_path / "train.jsonl", rows)
    with pytest.raises(UserError, match=r"(?s)(row|line) 3.*bad\.png"):
        toy.train(tmp_path / "run", data=data, method="nll", **seeing)
