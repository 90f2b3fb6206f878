"""The published models, and where their weights are."""

from tnt.model.config import TNTConfig

PUBLISHED = {
    "tnt_ti": TNTConfig(inner_dim=12, inner_heads=2, outer_dim=192, outer_heads=3),
    "tnt_s": TNTConfig(inner_dim=24, inner_heads=4, outer_dim=384, outer_heads=6),
    "tnt_b": TNTConfig(inner_dim=40, inner_heads=4, outer_dim=640, outer_heads=10),
}

# ImageNet-1k weights by (model, design). All use TNTConfig's default preprocessing.
REPOSITORIES = {
    ("tnt_s", "released"): "timm/tnt_s_patch16_224.in1k",
    ("tnt_s", "legacy"): "timm/tnt_s_legacy_patch16_224.in1k",
    ("tnt_b", "released"): "timm/tnt_b_patch16_224.in1k",
}


def published_with(inner_dim: int, outer_dim: int) -> TNTConfig | None:
    """The published model of these widths, if there is one."""
    widths = {(config.inner_dim, config.outer_dim): config for config in PUBLISHED.values()}
    return widths.get((inner_dim, outer_dim))


def imagenet_names() -> tuple[str, ...]:
    from torchvision.models import ResNet18_Weights

    return tuple(ResNet18_Weights.IMAGENET1K_V1.meta["categories"])
