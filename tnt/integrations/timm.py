"""Importing this registers `tnt_vision_nano`, `tnt_vision_ti`, `tnt_vision_s` and `tnt_vision_b` with timm."""

from collections.abc import Sequence
from typing import Any

from timm.models import generate_default_cfgs, register_model
from timm.models._features import FeatureGetterNet
from torch import nn

from tnt.factory import PRESETS, create
from tnt.model.backbone import select_layers
from tnt.model.config import TNTConfig
from tnt.model.network import TNT
from tnt.weights.catalogue import REPOSITORIES
from tnt.weights.foreign import to_timm_state_dict


class _TimmTNT(TNT):
    """A TNT with the further attributes that timm's tools ask a model for."""

    num_prefix_tokens = 1
    global_pool = "token"
    num_classes = property(lambda self: self.config.num_classes)
    in_chans = property(lambda self: self.config.in_chans)
    num_features = embed_dim = property(lambda self: self.config.outer_dim)
    head_hidden_size = property(lambda self: self.config.pooled_dim)

    @property
    def feature_info(self) -> list[dict[str, Any]]:
        shape = {"num_chs": self.config.outer_dim, "reduction": self.config.patch_size}
        return [{"module": f"blocks.{layer}", **shape} for layer in range(len(self.blocks))]

    def group_matcher(self, coarse: bool = False) -> dict[str, Any]:
        return {"stem": r"^(?:word|sentence)_embedding", "blocks": r"^blocks\.(\d+)"}

    def get_classifier(self) -> nn.Module:
        return self.head

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        _require_token_pool(global_pool)
        super().reset_classifier(num_classes)

    def prune_intermediate_layers(
        self, indices: int | Sequence[int] = 1, prune_norm: bool = False, prune_head: bool = True
    ) -> list[int]:
        """Drops what these layers' maps do not need, so that every parameter left gets a gradient."""
        layers = select_layers(indices, len(self.blocks))
        depth = max(layers) + 1
        self.blocks = self.blocks[:depth]
        self.config = self.config.replace(depth=depth, inner_layers=list(filter(self.config.has_inner, range(depth))))
        if prune_norm:
            self.norm = nn.Identity()  # type: ignore[assignment]
        if prune_head:
            self.reset_classifier(0)
        return layers


def _require_token_pool(global_pool: str | None) -> None:
    if global_pool not in (None, "token"):
        raise ValueError(f"global_pool={global_pool!r} is not supported: pool the result of forward_features yourself")


def _data_config(config: TNTConfig) -> dict[str, Any]:
    mean, std = (values * (config.in_chans // len(values)) for values in (config.mean, config.std))
    return {
        "input_size": (config.in_chans, *config.input_size),
        "mean": mean,
        "std": std,
        "crop_pct": config.crop_fraction,
        "crop_mode": "center" if config.keep_aspect else "squash",
        "interpolation": config.interpolation,
        "num_classes": config.num_classes,
        "first_conv": "word_embedding.proj",
        "classifier": "head",
    }


def _register(preset: str) -> None:
    def entry(
        pretrained: bool = False,
        features_only: bool = False,
        out_indices: Any = 3,
        global_pool: str | None = None,
        cache_dir: str | None = None,
        pretrained_cfg: Any = None,
        pretrained_cfg_overlay: Any = None,
        **overrides: Any,
    ) -> nn.Module:
        _require_token_pool(global_pool)
        if pretrained_cfg_overlay or pretrained_cfg not in (None, "", "in1k"):
            raise ValueError("pretrained_cfg and its overlay are not supported: read other weights with tnt.load")
        model: Any = create(preset, pretrained, cache_dir, **overrides)
        model.__class__ = _TimmTNT
        data_config = {"architecture": entry.__name__, **_data_config(model.config)}
        if features_only:
            model = FeatureGetterNet(model, out_indices)
        model.pretrained_cfg = model.default_cfg = data_config
        return model.train()  # as all of timm's models start

    entry.__name__ = _NAMES[preset]
    register_model(entry)


def _default_config(preset: str) -> tuple[str, dict[str, Any]]:
    repository = REPOSITORIES.get((preset, "released"))
    tag, source = (".in1k", {"hf_hub_id": repository}) if repository else ("", {})
    return _NAMES[preset] + tag, {**_data_config(PRESETS[preset]), **source}


_NAMES = {preset: preset.replace("tnt_", "tnt_vision_") for preset in PRESETS}
default_cfgs = generate_default_cfgs(dict(map(_default_config, PRESETS)))  # timm looks this name up
for _preset in PRESETS:
    _register(_preset)
__all__ = ["to_timm_state_dict"]  # registering adds the models' names, which are no attributes
