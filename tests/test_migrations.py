"""Files of other releases: older ones open, and newer ones say what they are."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
from helpers import close, same_weights, tiny
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import tnt

VERSION_1 = Path(__file__).parent / "formats/1"


@pytest.fixture
def old_run(tmp_path):
    return shutil.copytree(VERSION_1 / "run", tmp_path / "run")


def resume(run):
    images = load_file(VERSION_1 / "expected.safetensors")["images"]
    return tnt.train(torch.utils.data.TensorDataset(images, torch.arange(12) % 3), run, resume=True, device="cpu")


def assert_finished(run):
    expected = load_file(VERSION_1 / "expected.safetensors")["finished_head"]
    close(tnt.load(run / "checkpoint.pt", ema=False).head.weight, expected)


def edit_json(path, edit):
    document = json.loads(path.read_text())
    edit(document)
    path.write_text(json.dumps(document))


def as_another_release_saved(folder, edit):
    """Changes config.json and its copy in the weights alike."""
    edit_json(folder / "config.json", edit)
    weights = folder / "model.safetensors"
    state = {key: tensor.clone() for key, tensor in load_file(weights).items()}
    save_file(state, weights, {"tnt": (folder / "config.json").read_text()})


def edit_checkpoint(run, edit):
    contents = torch.load(run / "checkpoint.pt")
    edit(contents)
    torch.save(contents, run / "checkpoint.pt")


def test_an_old_model_is_left_alone_and_saved_again_in_the_present_version(old_run, tmp_path):
    before = {file.name: file.read_bytes() for file in old_run.iterdir()}
    model = tnt.load(old_run)
    assert before == {file.name: file.read_bytes() for file in old_run.iterdir()}
    assert model.config.task == "classify"
    assert tnt.load(old_run / "model.safetensors").config == model.config
    tnt.save(model, old_run)
    document = json.loads((old_run / "config.json").read_text())
    assert document["format_version"] > 1 and document["config"].keys() == asdict(model.config).keys()
    with safe_open(old_run / "model.safetensors", "pt") as file:
        assert json.loads(file.metadata()["tnt"]) == document
    same_weights(tnt.load(old_run), model)


def test_a_field_that_a_model_lacks_takes_its_default(tmp_path):
    model = tiny()
    tnt.save(model, tmp_path)
    as_another_release_saved(tmp_path, lambda d: [d["config"].pop(name) for name in ("task", "pool", "keep_aspect")])
    assert tnt.load(tmp_path).config == model.config


def test_a_setting_that_a_run_lacks_takes_its_default(old_run):
    edit_checkpoint(old_run, lambda c: [c["description"]["settings"].pop(name) for name in ("repeats", "clip_norm")])
    resume(old_run)
    assert_finished(old_run)


def test_class_names_edited_in_an_old_run_are_kept(old_run):
    edit_json(old_run / "config.json", lambda d: d["config"].update(class_names=["a", "b", "c"]))
    assert resume(old_run).config.class_names == ("a", "b", "c")
    assert_finished(old_run)


@pytest.mark.parametrize("name", ["", "model.safetensors"])
def test_a_newer_model_says_so_whatever_it_holds(tmp_path, name):
    tnt.save(tiny(), tmp_path)
    as_another_release_saved(tmp_path, lambda d: d.update(format_version=99, config={"colour": "red"}))
    with pytest.raises(ValueError, match=r"newer release, in format version 99.*upgrade"):
        tnt.load(tmp_path / name)


@pytest.mark.parametrize("use", [resume, lambda run: tnt.load(run / "checkpoint.pt")], ids=["resume", "load"])
def test_a_newer_run_says_so_and_is_left_alone(old_run, use):
    edit_checkpoint(old_run, lambda c: c.update(format_version=99, config={"format": "tnt", "format_version": 99}))
    before = (old_run / "checkpoint.pt").read_bytes()
    with pytest.raises(ValueError, match=r"newer release, in format version 99.*upgrade"):
        use(old_run)
    assert (old_run / "checkpoint.pt").read_bytes() == before


@pytest.mark.parametrize("version", [None, 0, "1", True])
def test_a_version_that_is_no_number_is_damage(old_run, version):
    edit_json(old_run / "config.json", lambda d: d.update(format_version=version))
    with pytest.raises(ValueError, match="format_version"):
        tnt.load(old_run)
