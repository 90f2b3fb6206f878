"""The record of which weights have never been trained."""

import copy
import json
import pickle

import pytest
import torch
from helpers import TINY, perturb, tiny
from safetensors.torch import save_file

import tnt


@pytest.fixture
def untrained(tmp_path):
    def saved(model):
        tnt.save(model, tmp_path / "saved")
        return json.loads((tmp_path / "saved/config.json").read_text())["untrained"]

    return saved


@pytest.mark.parametrize(
    "keep",
    [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), torch.compile, torch.nn.Module.half, lambda m: m.double()],
    ids=["copied", "pickled", "compiled", "half", "double"],
)
def test_a_new_model_stays_new(untrained, keep):
    assert untrained(keep(tnt.TNT(TINY))) == ["head", "inner", "outer"]


def test_a_step_in_the_users_own_loop_trains_only_what_it_moves(untrained):
    model = tnt.TNT(TINY)
    model(torch.randn(2, 3, 16, 16)).square().sum().backward()
    torch.optim.Adam(model.head.parameters()).step()
    assert untrained(model) == ["inner", "outer"]
    torch.optim.Adam(model.parameters()).step()
    assert untrained(model) == []


def test_a_loaded_state_dict_counts_as_trained(untrained):
    model = tnt.TNT(TINY)
    model.load_state_dict(tiny().state_dict())
    assert untrained(model) == []


def test_a_new_head_is_recorded_through_saves_until_it_is_trained(untrained, tmp_path):
    assert untrained(tiny()) == []
    assert untrained(tnt.load(tmp_path / "saved", img_size=24)) == []
    assert untrained(tnt.load(tmp_path / "saved", num_classes=5)) == ["head"]
    model = tnt.load(tmp_path / "saved")
    assert untrained(model) == ["head"]
    perturb(model.head)
    assert untrained(model) == []
    model.reset_classifier(2)
    assert untrained(model) == ["head"]


def test_values_that_look_new_do_not_outweigh_the_record(untrained, tmp_path):
    model = tiny()
    for name, parameter in model.named_parameters():
        if name == "head.bias" or "norm" in name:
            parameter.data.fill_(name.endswith("weight"))
    assert untrained(model) == []
    assert untrained(tnt.load(tmp_path / "saved")) == []


def test_a_trained_head_with_a_zero_bias_learns_at_the_low_rate(tmp_path):
    model, data = tiny(), [(torch.randn(3, 16, 16), index % 3) for index in range(20)]
    model.head.bias.data.zero_()
    tnt.save(model, tmp_path / "start")
    tnt.train(data, tmp_path / "run", model=tmp_path / "start", epochs=1, batch_size=999, lr=1e-4, new_lr=1e-2)
    moved = tnt.load(tmp_path / "run/checkpoint.pt", ema=False).head.bias.abs().max().item()
    assert moved == pytest.approx(1e-4, rel=0.01)  # Adam's first step is as long as its rate


def test_a_file_without_the_record_is_judged_by_its_values(untrained, tmp_path):
    model = tiny()
    tnt.save(model, tmp_path / "old")
    model.reset_classifier(3)
    save_file(model.state_dict(), tmp_path / "old/model.safetensors")
    document = json.loads((tmp_path / "old/config.json").read_text())
    del document["untrained"]
    (tmp_path / "old/config.json").write_text(json.dumps({**document, "format_version": 1}))
    assert untrained(tnt.load(tmp_path / "old")) == ["head"]
