"""What a model costs, part by part."""

from typing import Any, NamedTuple

from tnt.accelerate import backends, inner
from tnt.model.blocks import InnerBlock
from tnt.model.config import TNTConfig
from tnt.model.network import TNT


class Split(NamedTuple):
    embedding: int
    inner: int
    fusion: int
    outer: int
    head: int

    @property
    def total(self) -> int:
        return sum(self)


def summary(model: TNT) -> dict[str, Any]:
    """What `tnt info` prints."""
    sizes, work = parameters(model), multiply_adds(model.config)
    return {
        "parameters": {**sizes._asdict(), "total": sizes.total},
        "multiply_adds": {**work._asdict(), "total": work.total},
        "ratio_to_vit": work.total / vit_multiply_adds(model.config),
        "inner_path": inner_path(model),
    }


def inner_path(model: TNT) -> str:
    """How the inner blocks would run now, and why."""
    blocks = [part for part in model.modules() if isinstance(part, InnerBlock)]
    if not blocks:
        return "none in this model"
    words = next(model.parameters()).new_empty(0, model.config.num_words, model.config.inner_dim)
    if reasons := [plan for block in blocks if isinstance(plan := inner.plan(block, words), str)]:
        return f"plain PyTorch, because {reasons[0]}"
    return f"fused kernel ({backends.of_device(words).describe()})"


def parameters(model: TNT) -> Split:
    counts = dict.fromkeys(Split._fields, 0)
    for name, parameter in model.named_parameters():
        counts[next((part for part in counts if f"{part}." in name), "head")] += parameter.numel()
    return Split(**counts)


def multiply_adds(config: TNTConfig) -> Split:
    """The multiply-adds of the matrix products and convolutions, for one image of `config.img_size`."""
    n, m, c, d = config.grid[0] * config.grid[1], config.num_words, config.inner_dim, config.outer_dim
    inner_layers = sum(map(config.has_inner, range(config.depth)))
    paper = config.design == "paper"
    words = n * m * c * config.in_chans * (config.word_size if paper else 7) ** 2
    start = config.in_chans * config.patch_size**2 if config.patch_projection else 0 if paper else m * c
    excite = 2 * d * (d // 4) if config.squeeze_excite else 0
    return Split(
        embedding=words * config.has_words + n * d * start,
        inner=inner_layers * n * _block(m, c, config.inner_mlp_ratio or config.mlp_ratio),
        fusion=inner_layers * n * m * c * d,
        outer=config.depth * (_block(n + 1, d, config.mlp_ratio) + excite),
        head=config.pooled_dim * config.num_classes,
    )


def vit_multiply_adds(config: TNTConfig) -> int:
    """The same for a plain ViT with this patch size, depth and outer width."""
    n, d = config.grid[0] * config.grid[1], config.outer_dim
    patches = n * config.in_chans * config.patch_size**2 * d
    return patches + config.depth * _block(n + 1, d, config.mlp_ratio) + config.pooled_dim * config.num_classes


def _block(tokens: int, dim: int, mlp_ratio: float) -> int:
    """qkv and the output projection, the two products of attention, and the MLP."""
    return tokens * dim * (4 * dim + 2 * tokens + 2 * round(dim * mlp_ratio))
