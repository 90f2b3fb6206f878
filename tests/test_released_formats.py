"""What each format version wrote must open in every later release. Never regenerate these files."""

import pickle
import shutil
from pathlib import Path

import pytest
import torch
from helpers import close
from safetensors.torch import load_file

import tnt

VERSION_1 = Path(__file__).parent / "formats/1"  # a run that was stopped after its first epoch of two
VERSION_2 = VERSION_1.with_name("2")  # such a run for each of two tasks


def test_a_version_1_model_opens_whole():
    model, expected = tnt.load(VERSION_1 / "run"), load_file(VERSION_1 / "expected.safetensors")
    close(model(expected["images"]), expected["stopped"])
    assert (model.config.class_names, model.config.mean) == (("0", "1", "2"), (0.1, 0.2, 0.3))


def test_a_version_1_run_resumes(tmp_path):
    expected = load_file(VERSION_1 / "expected.safetensors")
    data = torch.utils.data.TensorDataset(expected["images"], torch.arange(12) % 3)
    run = shutil.copytree(VERSION_1 / "run", tmp_path / "run")
    tnt.train(data, run, resume=True, device="cpu")
    close(torch.load(run / "checkpoint.pt")["model"]["head.weight"], expected["finished_head"])


@pytest.mark.parametrize("task", ["regress", "segment"])
def test_version_2_opens_whole_and_resumes(task, tmp_path):
    expected, run = load_file(VERSION_2 / f"{task}.safetensors"), shutil.copytree(VERSION_2 / task, tmp_path / "run")
    model = tnt.load(run)
    close(model(expected["images"]), expected["stopped"])
    assert (model.config.task, model.config.mask_codes) == (task, ("0", "1", "2") if task == "segment" else ())
    tnt.train(torch.utils.data.TensorDataset(expected["images"], expected["targets"]), run, resume=True, device="cpu")
    close(tnt.load(run / "checkpoint.pt", ema=False)(expected["images"]), expected["finished"], 1e-3)


def test_a_pickle_without_the_newer_attributes_runs():
    model, images = tnt.load(VERSION_1 / "run"), torch.randn(2, 3, 8, 16)
    expected = model(images)
    del model.sentence_embedding.registers, model.blocks[0].prefix
    close(pickle.loads(pickle.dumps(model))(images), expected)
