"""`tnt.from_vit`: growing a TNT around a pretrained ViT."""

import math
from pathlib import Path
from typing import Any

import torch

from tnt._files import StrPath, read_json
from tnt.model.config import TNTConfig
from tnt.model.network import TNT
from tnt.weights import vit_formats
from tnt.weights.adapt import adapt, build, check, require_same_layout
from tnt.weights.catalogue import imagenet_names
from tnt.weights.files import State, read_tensors, weights_file
from tnt.weights.hub import PREPROCESSOR, locate
from tnt.weights.loading import naming
from tnt.weights.native import CONFIG, WEIGHTS


def from_vit(source: StrPath, **overrides: Any) -> TNT:
    """A TNT in eval mode that computes what the ViT does, until its new inner blocks are trained.

    Args:
        source: A hub id or folder: ViT or DINOv2 in the transformers layout, or a plain ViT in timm's.
        overrides: `TNTConfig` fields, such as `img_size`, `num_classes`, `inner_layers` and `inner_dim`.
    """
    path = locate(source, also=PREPROCESSOR)
    folder = path if path.is_dir() else path.parent
    document, preprocessor = (_read_if_there(folder / name) for name in (CONFIG, PREPROCESSOR))
    tensors = read_tensors(weights_file(path, path / WEIGHTS) if path.is_dir() else path)
    with naming(source):
        vit_formats.refuse_unsupported(document, tensors)
        state = vit_formats.to_outer_layout(tensors)
        vit, input_size = _vit_config(state, document, preprocessor, overrides)
        check(state, vit)

        inner = {"inner_layers": None, "inner_dim": 4 * max(2, round(vit.outer_dim / 64)), "inner_heads": 4}
        wanted = vit.replace(**{"img_size": input_size, **inner, **overrides})
        require_same_layout(vit, vit.replace(outer_heads=wanted.outer_heads, patch_size=wanted.patch_size))
        p = vit.patch_size
        if odd := [side for side in wanted.input_size if side % p]:
            raise ValueError(
                f"img_size={wanted.img_size} is no multiple of its patch, {p}. The ViT would drop the rest and a TNT "
                f"pads it, so they would differ: use {max(odd[0] // p, 1) * p} or {(max(odd[0] // p, 1) + 1) * p}"
            )
        grown = TNT(wanted)
        for block in grown.blocks:
            _silence(block.fusion)
        new = {key: tensor for key, tensor in grown.state_dict().items() if _is_added(key)}
        return build(adapt({key: tensor.float() for key, tensor in state.items()}, vit, wanted) | new, wanted)


def _is_added(name: str) -> bool:
    """Whether a parameter is among those that a TNT adds to a ViT."""
    return name.startswith("word_embedding.") or ".inner." in name or ".fusion." in name


def fast_learners(model: TNT) -> list[str]:
    """The names of the added parameters that want a higher rate, if the model is still as `from_vit` made it.

    Each fusion's last step is left out. Adam grows it whether or not the words are of use yet, and at the
    higher rate their noise would disturb the ViT.
    """
    gates = [_last_step(block.fusion) for block in model.blocks if block.fusion is not None]
    if not model.config.patch_projection or any(gate.weight.any() for gate in gates):
        return []
    slow = {parameter for gate in gates for parameter in gate.parameters()}
    return [name for name, parameter in model.named_parameters() if _is_added(name) and parameter not in slow]


def _silence(fusion: Any) -> None:
    if fusion is not None:
        for parameter in _last_step(fusion).parameters():
            torch.nn.init.zeros_(parameter)


def _last_step(fusion: Any) -> Any:
    return fusion.out_norm if isinstance(fusion.out_norm, torch.nn.LayerNorm) else fusion.proj


def _vit_config(
    state: State, document: dict[str, Any], preprocessor: dict[str, Any], overrides: dict[str, Any]
) -> tuple[TNTConfig, Any]:
    """The ViT as a TNT without inner blocks, and the image size that it is meant for."""
    input_size = None
    if "model_type" in document:
        fields, input_size = vit_formats.transformers_settings(document, preprocessor)
    else:
        fields = vit_formats.timm_settings(document, state)
    fields["outer_heads"] = fields["outer_heads"] or overrides.get("outer_heads")
    fields |= {name: overrides[name] for name in ["interpolation"] if name in overrides}
    if fields["outer_heads"] is None:
        raise ValueError("it does not record its number of heads: pass outer_heads=...")

    d, channels, patch, _ = state["sentence_embedding.from_pixels.weight"].shape
    classes, pooled = state["head.weight"].shape if "head.weight" in state else (0, d)
    if (
        classes == 1000
        and not fields.get("class_names")
        and "in1k" in document.get("pretrained_cfg", {}).get("tag", "")
    ):
        fields["class_names"] = imagenet_names()
    if len(fields.get("class_names") or ()) != classes or not classes:
        fields["class_names"] = None
    fields["img_size"] = [side // patch * patch for side in TNTConfig(img_size=fields["img_size"]).input_size]
    config = TNTConfig(
        **fields,
        patch_size=patch,
        word_size=math.ceil(patch / 4),
        in_chans=channels,
        num_classes=classes,
        depth=sum(key.endswith(".mlp.fc1.weight") for key in state),
        outer_dim=d,
        mlp_ratio=len(state["blocks.0.outer.mlp.fc1.weight"]) / d,
        qkv_bias="blocks.0.outer.attn.qkv.bias" in state,
        layer_scale="blocks.0.outer.scale1.weight" in state,
        pool="token" if pooled == d else "token+mean",
        patch_projection=True,
        inner_layers=(),
    )
    height, width = input_size or config.input_size
    return config, height if height == width else (height, width)


def _read_if_there(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}
