"""Where the head reads the class token alone, the last outer block need not compute the others."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from torch import Tensor

from tnt.accelerate import stock, switch

_SCALED_BLOCK = {**stock.BLOCK, "scale1": "LayerScale", "scale2": "LayerScale"}


def class_token_where_possible(plain: Callable[[Any, Tensor], Tensor]) -> Callable[[Any, Tensor], Tensor]:
    """Decorates `TNT.forward`."""

    @wraps(plain)
    def forward(self: Any, images: Tensor) -> Tensor:
        if not _others_are_unseen(self):
            return plain(self, images)
        *body, last = self.blocks
        return self.forward_head(self._encode(images, [*body, partial(_last_layer, last)]))

    return forward


def _first_token(block: Any, x: Tensor) -> Tensor:
    """`block(x)[:, :1]`, for an outer block without squeeze and excitation."""
    x = x[:, :1] + block.drop_path(block.scale1(block.attn(block.norm1(x), queries=1)))
    return x + block.drop_path(block.scale2(block.mlp(block.norm2(x))))


def _last_layer(layer: Any, words: Tensor, sentences: Tensor) -> tuple[Tensor, Tensor]:
    words, sentences = layer._inner_and_fusion(words, sentences)
    return words, _first_token(layer.outer, sentences)


def _others_are_unseen(model: Any) -> bool:
    return (
        model.config.pool == "token"
        and not switch.why_plain()
        and not stock.is_patched(model, stock.KINDS["TNT"], "forward_features", "forward_head")
        and stock.is_stock(model.blocks[-1], "TNTBlock")
        and stock.is_stock(model.blocks[-1].outer, "OuterBlock")
        and stock.is_stock(model.norm, "LayerNorm")
        and not stock.why_altered(model.blocks[-1].outer, _SCALED_BLOCK if model.config.layer_scale else stock.BLOCK)
    )
