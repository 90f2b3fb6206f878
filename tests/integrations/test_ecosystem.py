from pathlib import Path

import peft
import pytest
import timm
import timm.optim
import torch
from helpers import close, same_weights, tiny
from PIL import Image
from skimage import data

import tnt
from tnt.integrations.timm import to_timm_state_dict


def test_timm_creates_our_models_and_keeps_its_own():
    assert timm.list_models("tnt_vision_*") == [f"tnt_vision_{size}" for size in ("b", "mini", "nano", "s", "ti")]
    assert len(timm.create_model("tnt_vision_mini", features_only=True).feature_info.channels()) == 2
    assert timm.models.model_entrypoint("tnt_s_patch16_224").__module__ == "timm.models.tnt"
    model = timm.create_model("tnt_vision_nano", num_classes=7, img_size=48, drop_path_rate=0.1)
    assert isinstance(model, tnt.TNT) and model.num_classes == 7
    cat = Image.fromarray(data.chelsea())
    image = timm.data.create_transform(**timm.data.resolve_data_config(model=model))(cat)
    close(image, tnt.preprocess(model, cat), 1e-6)
    close(tnt.optimize(model)(image[None]), model.eval()(image[None]))


def test_features_only():
    backbone = timm.create_model("tnt_vision_nano", features_only=True, out_indices=(0, -2))
    maps = backbone(torch.randn(1, 3, 40, 64))
    assert [each.shape for each in maps] == [(1, 96, 5, 8)] * 2
    assert (backbone.feature_info.channels(), backbone.feature_info.reduction()) == ([96, 96], [8, 8])
    maps[-1].sum().backward()
    assert all(p.grad is not None for p in backbone.parameters())


def test_timms_optimiser_groups_agree_with_ours():
    model = timm.create_model("tnt_vision_nano")
    theirs = timm.optim.create_optimizer_v2(model, "adamw", lr=1.0, weight_decay=0.1, layer_decay=0.5).param_groups
    ours = model.parameter_groups(1.0, 0.1, 0.5)
    assert {p: (g["lr_scale"], g["weight_decay"]) for g in theirs for p in g["params"]} == {
        p: (g["lr"], g["weight_decay"]) for g in ours for p in g["params"]
    }


@pytest.mark.parametrize("options", [{}, {"design": "legacy"}, {"qkv_bias": True, "word_pos": False}])
def test_weights_go_back_to_timm(options):
    model, images = tiny(**options), torch.randn(2, 3, 16, 16)
    theirs = timm.models.tnt.TNT(
        16, 8, num_classes=3, embed_dim=16, inner_dim=4, depth=2, num_heads_inner=2, num_heads_outer=2,
        first_stride=2, legacy=model.config.design == "legacy", qkv_bias=model.config.qkv_bias,
    )  # fmt: skip
    theirs.load_state_dict(to_timm_state_dict(model))
    close(theirs.eval()(images), model(images))
    with pytest.raises(ValueError, match="paper design"):
        to_timm_state_dict(tiny(design="paper"))


def test_torch_hub():
    model = torch.hub.load(str(Path(__file__).parents[2]), "tnt_nano", source="local", num_classes=4)
    assert model(torch.randn(1, 3, 32, 32)).shape == (1, 4)


def test_lora_on_inner_and_outer_attention_trains_and_merges(tmp_path):
    model, images, labels = tiny(), torch.randn(6, 3, 16, 16), torch.arange(6) % 3
    lora = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["attn.qkv", "attn.proj"]))
    optimizer, losses = torch.optim.Adam(lora.parameters(), 1e-2), []
    for _ in range(8):
        losses.append(torch.nn.functional.cross_entropy(lora(images), labels))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0]
    assert [bool(p.any()) for name, p in lora.named_parameters() if "lora_B" in name] == [True] * 8
    with pytest.raises(ValueError, match="adapter"):
        tnt.save(lora, tmp_path)
    with pytest.raises(ValueError, match="adapter"):
        tnt.optimize(model)

    expected = lora(images)
    merged = lora.merge_and_unload()
    close(tnt.optimize(merged)(images), expected)
    tnt.save(merged, tmp_path)
    same_weights(tnt.load(tmp_path), merged)
