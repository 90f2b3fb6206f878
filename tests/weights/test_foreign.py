"""Checkpoints saved by other implementations, with their logits."""

import json
import shutil
from pathlib import Path

import pytest
import timm
import torch
from helpers import close, perturb
from safetensors.torch import load_file, save_file

import tnt

FILES = Path(__file__).parent / "checkpoints"
EXPECTED = load_file(FILES / "expected.safetensors")
IMAGES = EXPECTED["images"]
HEADS = {"inner_heads": 2, "outer_heads": 2}


@pytest.mark.parametrize(
    ("file", "design"),
    [("timm.safetensors", "released"), ("timm_legacy.safetensors", "legacy"), ("authors.pth.tar", "released"),
     ("authors_se.pth.tar", "released"), ("mmpretrain.pth", "legacy")],
)  # fmt: skip
def test_logits_match_whatever_the_file_is_called(file, design, tmp_path):
    model = tnt.load(shutil.copy(FILES / file, tmp_path / "weights"), **HEADS)
    assert (model.config.design, model.config.img_size, model.training) == (design, 48, False)
    close(model(IMAGES), EXPECTED[file.split(".")[0]])


@pytest.mark.parametrize(("ema", "which", "said"), [(None, "ema", "took the EMA"), (False, "raw", "took the raw")])
def test_a_training_checkpoint_says_which_weights_it_gave(ema, which, said, caplog):
    model = tnt.load(FILES / "authors_training.pth.tar", ema=ema, **HEADS)
    close(model(IMAGES), EXPECTED[f"authors_training.{which}"])
    assert said in caplog.text


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "_orig_mod.module.", "module._orig_mod."])
def test_wrapped_keys_in_the_old_pickle_format(prefix, tmp_path):
    state = {prefix + key: value for key, value in load_file(FILES / "timm.safetensors").items()}
    torch.save(state, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    close(tnt.load(tmp_path / "old.pt", **HEADS)(IMAGES), EXPECTED["timm"])


def test_unknown_head_counts_are_asked_for():
    with pytest.raises(ValueError, match="inner_heads"):
        tnt.load(FILES / "timm.safetensors")


def test_a_new_head_leaves_the_rest_strict(tmp_path):
    state = load_file(FILES / "timm.safetensors")
    state["stray.weight"] = state.pop("blocks.1.mlp.fc2.bias")
    save_file(state, tmp_path / "odd.safetensors")
    with pytest.raises(ValueError, match=r"missing: blocks.1.outer.mlp.fc2.bias; unexpected: stray.weight"):
        tnt.load(tmp_path / "odd.safetensors", num_classes=2, **HEADS)


def test_overrides_adapt_the_weights():
    source = tnt.load(FILES / "timm.safetensors", **HEADS)
    model = tnt.load(FILES / "timm.safetensors", num_classes=9, in_chans=1, img_size=(32, 80), **HEADS)
    grey = torch.randn(2, 1, 32, 80)
    assert model(grey).shape == (2, 9)
    close(model.forward_features(grey), source.forward_features(grey.expand(-1, 3, -1, -1)))
    table = timm.layers.resample_abs_pos_embed(source.sentence_embedding.position[None], [2, 5], [3, 3])
    close(model.sentence_embedding.position, table[0], 1e-6)
    six = tnt.load(FILES / "timm.safetensors", in_chans=6, **HEADS)
    close(six(IMAGES.repeat(1, 2, 1, 1)), EXPECTED["timm"])


def test_a_grid_that_is_not_square_is_asked_for_or_read_from_timms_config(tmp_path):
    sizes = {"embed_dim": 16, "inner_dim": 4, "depth": 1, "num_heads_inner": 2, "num_heads_outer": 2}
    theirs = perturb(timm.models.tnt.TNT((16, 64), num_classes=2, qkv_bias=True, mlp_ratio=2, **sizes)).eval()
    save_file(theirs.state_dict(), tmp_path / "model.safetensors")
    images = torch.randn(1, 3, 16, 64)
    with pytest.raises(ValueError, match=r"2x2 or a 1x4 grid.*trained_size"):
        tnt.load(tmp_path, img_size=(16, 64), **HEADS)
    close(tnt.load(tmp_path, trained_size=(16, 64), **HEADS)(images), theirs(images))

    recorded = {"input_size": [3, 16, 64], "mean": [0.1, 0.2, 0.3], "crop_pct": 0.8}
    (tmp_path / "config.json").write_text(json.dumps({"label_names": ["x", "y"], "pretrained_cfg": recorded}))
    model = tnt.load(tmp_path, **HEADS)
    close(model(images), theirs(images))
    assert (model.config.class_names, model.config.mean, model.config.crop_fraction) == (
        ("x", "y"),
        (0.1, 0.2, 0.3),
        0.8,
    )


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_pickle_runs_no_code(tmp_path):
    torch.save({"state_dict": {}, "extra": Touches(tmp_path / "touched")}, tmp_path / "object.pth")
    with pytest.raises(ValueError, match=r"object\.pth holds a Python object"):
        tnt.load(tmp_path / "object.pth")
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize("file", ["timm.safetensors", "authors.pth.tar"])
@pytest.mark.parametrize("kept", [0, 5, 50_000])
def test_truncated_files_are_named(file, kept, tmp_path):
    (tmp_path / file).write_bytes((FILES / file).read_bytes()[:kept])
    with pytest.raises(ValueError, match=f"{file} is truncated"):
        tnt.load(tmp_path / file, **HEADS)


def test_another_kind_of_model_is_named(tmp_path):
    torch.save(torch.nn.Linear(2, 2).state_dict(), tmp_path / "other.pth")
    with pytest.raises(ValueError, match=r"other\.pth: it is not a TNT"):
        tnt.load(tmp_path / "other.pth")


@pytest.mark.parametrize("key", ["patch_pos", "pixel_pos"])
def test_a_missing_table_is_an_error_unless_it_is_meant(key, tmp_path):
    state = load_file(FILES / "timm.safetensors")
    del state[key]
    save_file(state, tmp_path / "weights")
    with pytest.raises(ValueError, match=r"missing: \w+\.position|position is missing"):
        tnt.load(tmp_path / "weights", **HEADS)
    option = "word_pos" if key == "pixel_pos" else "sentence_pos"
    assert not getattr(tnt.load(tmp_path / "weights", **HEADS, **{option: False}).config, option)


def test_a_folder_that_timm_saved_needs_no_help(tmp_path):
    arguments = {"img_size": (16, 32), "patch_size": 8, "first_stride": 2, "depth": 1, "num_classes": 2}
    arguments |= {"num_heads_inner": 2, "num_heads_outer": 3}
    theirs, images = perturb(timm.create_model("tnt_s_patch16_224", **arguments), 0.05), torch.randn(1, 3, 16, 32)
    labels = {"label_names": {1: "dog", 0: "cat"}}
    timm.models._hub.save_for_hf(theirs, tmp_path, labels, arguments, safe_serialization="both")
    for source in (tmp_path, tmp_path / "model.safetensors", tmp_path / "pytorch_model.bin"):
        model = tnt.load(source)
        close(model(images), theirs(images))
        assert model.config.class_names == ("cat", "dog")
