"""What each format version wrote must open in every later release. Never regenerate these files."""

import shutil
from pathlib import Path

import torch
from helpers import close
from safetensors.torch import load_file

import tnt

VERSION_1 = Path(__file__).parent / "formats/1"  # a run that was stopped after its first epoch of two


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
