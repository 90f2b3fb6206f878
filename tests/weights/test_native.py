import json
import os
import shutil

import pytest
import torch
from helpers import close, configs, perturb, same_weights, tiny
from huggingface_hub import ModelCard
from hypothesis import given

import tnt


@given(config=configs())
def test_any_model_comes_back_whole(tmp_path, config):
    model = perturb(tnt.TNT(config))
    tnt.save(model, tmp_path)
    for source in (tmp_path, tmp_path / "model.safetensors"):
        loaded = tnt.load(source)
        assert loaded.config == config
        same_weights(loaded, model)


def test_names_stay_text_and_the_card_is_valid(tmp_path):
    names = ("猫", "$x$ <b>\n---\n```", "null")
    tnt.save(torch.compile(tiny(class_names=names)), tmp_path)
    assert tnt.load(tmp_path).config.class_names == names
    assert "猫" in (tmp_path / "config.json").read_text(encoding="utf-8")
    card = ModelCard.load(tmp_path / "README.md")
    assert card.data.pipeline_tag == "image-classification"
    assert r'    "$x$ <b>\n---\n```",' in card.text.splitlines()
    assert sorted(os.listdir(tmp_path)) == ["README.md", "config.json", "model.safetensors"]


@pytest.mark.parametrize(
    ("fields", "pipeline", "row"),
    [
        ({"task": "multilabel"}, "image-classification", "| Labels | 3 |"),
        ({"task": "regress"}, "image-classification", "| Values | 3 |"),
        ({"task": "segment", "pool": "none"}, "image-segmentation", "each pixel"),
        ({"num_classes": 0}, "image-feature-extraction", "no head"),
    ],
)
def test_the_card_fits_the_task(fields, pipeline, row, tmp_path):
    tnt.save(tiny(**fields), tmp_path)
    card = ModelCard.load(tmp_path / "README.md")
    assert card.data.pipeline_tag == pipeline and row in card.text


def test_the_card_follows_the_model_until_it_is_edited(tmp_path):
    card = tmp_path / "README.md"
    tnt.save(tiny(), tmp_path)
    tnt.save(tiny(num_classes=4), tmp_path)
    assert "| Classes | 4 |" in card.read_text()
    card.write_text(card.read_text() + "My notes")
    tnt.save(tiny(), tmp_path)
    assert card.read_text().endswith("My notes")


@pytest.mark.parametrize("renames", [0, 1])
@pytest.mark.parametrize("classes", [3, 5])
def test_interrupted_saves_leave_the_earlier_model(tmp_path, monkeypatch, renames, classes):
    earlier, later, replace = tiny(), tiny(num_classes=classes), os.replace
    tnt.save(earlier, tmp_path)
    for allowed in (renames, 0):  # the second starts from what the first left
        budget = [None] * allowed

        def interrupted(source, target, budget=budget):
            if not budget:
                raise KeyboardInterrupt
            budget.pop()
            replace(source, target)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(os, "replace", interrupted)
            tnt.save(later, tmp_path)
        same_weights(tnt.load(tmp_path), earlier)
    tnt.save(later, tmp_path)
    same_weights(tnt.load(tmp_path), later)


def test_a_loaded_model_does_not_depend_on_its_file(tmp_path):
    model, images = tiny(), torch.randn(1, 3, 16, 16)
    tnt.save(model, tmp_path)
    loaded = tnt.load(tmp_path)
    with (tmp_path / "model.safetensors").open("r+b") as file:
        file.write(bytes(10_000))
    close(loaded(images), model(images), 0)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda d: d.update(format_version=99), "newer release, in format version 99"),
        (lambda d: d["config"].update(depth=10**9), "depth=1000000000"),
        (lambda d: d["config"].update(outer_dim=2**20), "wrong shape"),
        (lambda d: d["config"].update(outer_dim=2**70), "far more"),
        (lambda d: d["config"].update(colour="red"), "colour"),
        (lambda d: d["config"].pop("inner_heads"), "inner_heads"),
        (lambda d: d.update(grid=[4, 1]), "grid"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(tmp_path, edit, message):
    tnt.save(tiny(), tmp_path)
    document = json.loads((tmp_path / "config.json").read_text())
    edit(document)
    (tmp_path / "config.json").write_text(json.dumps(document))
    with pytest.raises(ValueError, match=message):
        tnt.load(tmp_path)


def test_a_config_edited_on_windows_loads(tmp_path):
    tnt.save(tiny(class_names=["a", "b", "c"]), tmp_path)
    path = tmp_path / "config.json"
    path.write_text(path.read_text().replace('"a"', '"é"'), encoding="utf-8-sig", newline="\r\n")
    assert tnt.load(tmp_path).config.class_names == ("é", "b", "c")


def test_weights_of_another_model_of_the_same_shape_are_refused(tmp_path):
    tnt.save(tiny(class_names=["a", "b", "c"]), tmp_path / "one")
    tnt.save(tiny(class_names=["x", "y", "z"]), tmp_path / "two")
    shutil.copy(tmp_path / "two/model.safetensors", tmp_path / "one")
    with pytest.raises(ValueError, match="another model"):
        tnt.load(tmp_path / "one")


def test_save_refuses_what_would_be_lost(tmp_path):
    model = tiny()
    (tmp_path / "config.json").write_text('{"mine": 1}')
    with pytest.raises(FileExistsError, match="from elsewhere"):
        tnt.save(model, tmp_path)
    model.head = torch.nn.Linear(16, 9)
    with pytest.raises(ValueError, match="reset_classifier"):
        tnt.save(model, tmp_path / "new")
    assert os.listdir(tmp_path) == ["config.json"]


def test_a_grid_is_resized_from_one_that_is_not_square(tmp_path):
    model, images = tiny(img_size=(8, 32)), torch.randn(1, 3, 24, 16)
    tnt.save(model, tmp_path)
    close(tnt.load(tmp_path, img_size=(24, 16))(images), model(images), 1e-6)


def test_changes_that_no_tensor_shows_are_refused(tmp_path):
    model = tiny()
    tnt.save(model, tmp_path)
    with pytest.raises(ValueError, match="outer_heads=2, not 4"):
        tnt.load(tmp_path, outer_heads=4)
    model.blocks[0].outer.mlp.act = torch.nn.ReLU()
    with pytest.raises(ValueError, match=r"mlp\.act"):
        tnt.save(model, tmp_path)
