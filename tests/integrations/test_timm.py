"""timm's arguments, saved folders and feature classes."""

import pytest
import segmentation_models_pytorch as smp
import timm
import torch
import torch.nn.functional as F
from helpers import close, perturb, same_weights, tiny
from PIL import Image
from safetensors.torch import save_file
from skimage import data

import tnt
import tnt.integrations.timm

IMAGES = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
MEAN, STD = (0.1, 0.2, 0.3), (0.4, 0.6, 0.7)
CAT = Image.fromarray(data.chelsea())


def nano(name="tnt_vision_nano", **arguments):
    torch.manual_seed(0)
    return timm.create_model(name, **arguments)


@pytest.mark.parametrize("resolve", [timm.data.resolve_data_config, timm.data.resolve_model_data_config])
@pytest.mark.parametrize("fields", [{"crop_fraction": 0.8}, {"keep_aspect": False}])
def test_timm_finds_a_loaded_models_preprocessing(resolve, fields, tmp_path):
    tnt.save(tiny(mean=MEAN, std=STD, **fields), tmp_path)
    model = tnt.load(tmp_path)
    found = resolve(model=model)
    assert [tuple(found[name]) for name in ("input_size", "mean", "std")] == [(3, 16, 16), MEAN, STD]
    close(timm.data.create_transform(**found)(CAT), tnt.preprocess(model, CAT), 1e-5)
    model.pretrained_cfg = {"mean": STD}
    assert resolve(model=model)["mean"] == STD


@pytest.mark.parametrize("fields", [{}, {"pool": "none", "word_stem": True, "fit": "pad"}])
def test_timm_opens_a_saved_folder(fields, tmp_path):
    model = tiny(class_names=["a", "b", "c"], **fields)
    tnt.save(model, tmp_path)
    opened = timm.create_model(f"local-dir:{tmp_path}", pretrained=True)
    close(opened.eval()(IMAGES), model(IMAGES))
    assert opened.config == model.config and opened.pretrained_cfg["label_names"] == ["a", "b", "c"]
    assert timm.create_model(f"local-dir:{tmp_path}", pretrained=True, num_classes=5)(IMAGES).shape[1] == 5
    assert timm.create_model(f"local-dir:{tmp_path}").norm.weight.eq(1).all()


@pytest.mark.parametrize("arguments", [{"global_pool": "avg"}, {"pool": "token+mean", "fit": "stretch", "mean": MEAN}])
def test_what_timm_saves_of_our_model_opens_in_both(arguments, tmp_path):
    model = perturb(nano(depth=1, **arguments), 0.05).eval()
    model.reset_classifier(3)
    timm.models._hub.save_for_hf(model, tmp_path, {"label_names": ["a", "b", "c"]}, safe_serialization=True)
    for opened in (tnt.load(tmp_path), timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()):
        close(opened(IMAGES), model(IMAGES))
        assert (opened.config.class_names, opened.config.fit) == (("a", "b", "c"), model.config.fit)
        close(tnt.preprocess(opened, CAT), tnt.preprocess(model, CAT))


@pytest.mark.parametrize("global_pool", ["", "avg", "token"])
@pytest.mark.parametrize("num_classes", [0, 3])
def test_the_arguments_of_timms_tnt_mean_the_same(global_pool, num_classes):
    arguments = {"img_size": 32, "embed_dim": 16, "inner_dim": 4, "depth": 1, "num_heads_inner": 2, "legacy": True}
    arguments |= {"num_heads_outer": 4, "patch_size": 8, "first_stride": 2, "num_classes": num_classes}
    ours = perturb(nano(**arguments, global_pool=global_pool)).eval()
    theirs = timm.models.tnt.TNT(**arguments, global_pool=global_pool).eval()
    ours.reset_classifier(num_classes, "token")
    theirs.load_state_dict(tnt.integrations.timm.to_timm_state_dict(ours))
    state = ours.state_dict()
    ours.reset_classifier(num_classes, global_pool)
    for model in (ours, nano(**arguments, global_pool=global_pool).eval()):
        model.load_state_dict(state)
        close(model(IMAGES), theirs(IMAGES))
        assert model.global_pool == global_pool


@pytest.mark.parametrize(("name", "value"), [("device", torch.device("meta")), ("dtype", torch.float64)], ids=str)
def test_create_model_takes_device_and_dtype(name, value):
    assert {getattr(parameter, name) for parameter in nano(**{name: value}).parameters()} == {value}


@pytest.mark.parametrize("name", ["proj_drop_rate", "pos_drop_rate"])
def test_create_model_takes_timms_dropout(name):
    model = nano(depth=1, drop_rate=0.0, **{name: 0.5})
    assert not torch.equal(model(IMAGES), model(IMAGES))
    assert (model.drop.p, model.blocks[0].outer.mlp.drop.p) == ((0.5, 0) if name == "pos_drop_rate" else (0, 0.5))


def test_weights_and_preprocessing_from_an_overlay(tmp_path):
    model = perturb(tnt.tnt_nano(), 0.05).eval()
    tnt.save(model, tmp_path)
    save_file(model.state_dict(), tmp_path / "bare.safetensors")
    files = [{"file": str(tmp_path / name)} for name in ("model.safetensors", "bare.safetensors")]
    for overlay in (*files, {"state_dict": model.state_dict()}):
        opened = nano(pretrained=True, pretrained_cfg_overlay={**overlay, "mean": MEAN})
        same_weights(opened, model)
        assert timm.data.resolve_data_config(model=opened)["mean"] == opened.config.mean == MEAN


@pytest.mark.parametrize(
    ("arguments", "error"),
    [({"colour": 1}, TypeError), ({"global_pool": "map"}, ValueError),
     ({"features_only": True, "feature_cls": "x"}, ValueError)],
)  # fmt: skip
def test_what_is_unknown_is_named(arguments, error):
    with pytest.raises(error, match=list(arguments)[-1]):
        nano(**arguments)


def test_a_model_without_pooling_is_not_saved_as_one_with(tmp_path):
    with pytest.raises(ValueError, match="replaced"):
        tnt.save(nano(depth=1, global_pool=""), tmp_path)


def test_set_input_size_keeps_the_outputs_at_that_size():
    model, images = perturb(nano(depth=1), 0.05).eval(), torch.randn(1, 3, 48, 24)
    before = model(images)
    model.set_input_size(img_size=(48, 24))
    close(model(images), before)
    assert len(model.sentence_embedding.position) == 19 and model.pretrained_cfg["input_size"] == (3, 48, 24)


@pytest.mark.parametrize("kind", ["getter", "list", "dict", "hook", "fx"])
def test_each_feature_class(kind):
    expected = nano().forward_intermediates(IMAGES, [0, 2], intermediates_only=True)
    backbone = nano(features_only=True, feature_cls=kind, out_indices=(0, -2))
    maps = backbone(IMAGES)
    maps = [maps["0"], maps["2"]] if kind == "dict" else maps
    if kind in ("hook", "fx"):  # tokens, as from timm's own transformers
        maps = [tokens[:, 1:].mT.unflatten(2, (4, 4)) for tokens in maps]
    close(maps, expected)
    maps[-1].sum().backward()
    assert all(p.grad is not None for p in backbone.parameters())


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_scripted_with_and_without_fx_at_any_size():
    model = perturb(nano(depth=1, pool="token+mean", drop_path_rate=0.1), 0.05)
    with pytest.raises(ValueError, match=r"eval\(\)"):
        torch.jit.script(model)
    scripted = torch.jit.script(model.eval())
    extractor = torch.jit.script(timm.models.create_feature_extractor(model, ["head"]))
    for images in (IMAGES, torch.randn(3, 3, 19, 50)):
        close((scripted(images), extractor(images)["head"]), (model(images),) * 2)


def test_timms_extractor_takes_a_dense_model():
    model = tiny(pool="none", dense_dim=4)
    close(timm.models.create_feature_extractor(model, ["head"])(IMAGES)["head"], model(IMAGES))


def test_a_pyramid_holds_words_and_sentences():
    images, sizes = torch.randn(1, 3, 64, 32), {"patch_size": 16, "word_size": 4}
    layers = nano(**sizes).forward_intermediates(images, intermediates_only=True, return_words=True)
    expected = [layers[0][1], F.avg_pool2d(layers[1][1], 2), layers[2][0], F.avg_pool2d(layers[3][0], 2)]
    close(nano("tnt_pyramid_nano", features_only=True, **sizes)(images), expected)
    named = nano("tnt_pyramid_nano", features_only=True, out_indices=(1, 2), feature_cls="dict", **sizes)
    close(named(images), {"1": expected[1], "2": expected[2]})


@pytest.mark.parametrize("network", [smp.Unet, smp.FPN])
def test_the_encoder_of_a_segmentation_network(network):
    model = network("tu-tnt_pyramid_nano", encoder_weights=None, classes=3)
    logits = model(torch.randn(2, 3, 32, 64))
    assert logits.shape == (2, 3, 32, 64)
    logits.square().mean().backward()
    assert all(p.grad is not None for p in model.encoder.parameters())
