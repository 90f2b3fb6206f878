"""Attention weights, and their rollout from the class token back to the image."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from tnt.accelerate.attention import split_heads
from tnt.deploy.borrowing import evaluating, on_device_of
from tnt.model.backbone import select_layers
from tnt.model.checks import check_images
from tnt.model.embeddings import word_map
from tnt.model.network import TNT


@dataclass
class AttentionMaps:
    """Attention by layer index. The last two axes are query and key, and each row sums to 1."""

    logits: Tensor
    grid: tuple[int, int]  # rows and columns of sentences
    outer: dict[int, Tensor] = field(default_factory=dict)  # (batch, heads, 1 + n, 1 + n)
    inner: dict[int, Tensor] = field(default_factory=dict)  # (batch, rows, columns, heads, m, m)
    # (batch, n): the fusion's length over the sum of its own and the sentence token's
    fusion_share: dict[int, Tensor] = field(default_factory=dict)


def capture_attention(model: TNT, images: Tensor, layers: int | Sequence[int] | None = None) -> AttentionMaps:
    """The attention of the given layer or layers, or of all, in eval mode. The model is left as it was."""
    if not isinstance(model, TNT):
        raise TypeError(f"expected a TNT, got {type(model).__name__}: give the model itself, not a copy or wrapper")
    chosen = select_layers(layers if layers is None or isinstance(layers, Sequence) else [layers], len(model.blocks))
    with evaluating(model, own_hooks=True) as model, ExitStack() as hooks:
        check_images(images, model.config.in_chans)
        images = on_device_of(model, images)
        # Hooks turn the fast paths off, which rounds differently. So the logits get a pass of their own.
        maps = AttentionMaps(model(images), model.config.replace(img_size=tuple(images.shape[2:])).grid)

        def watch(module: Any, record: Callable[[Tensor, Tensor], None]) -> None:
            hooks.enter_context(module.register_forward_hook(lambda _, inputs, output: record(inputs[0], output)))

        def weights(into: dict[int, Tensor], layer: int, heads: int, _: Tensor, qkv: Tensor) -> None:
            q, k, _ = split_heads(qkv.float() if qkv.element_size() < 4 else qkv, heads)
            into[layer] = (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1)

        fused: dict[int, Tensor] = {}

        def keep_fused(layer: int, _: Tensor, output: Tensor) -> None:
            fused[layer] = output.flatten(1, 2)

        def share(layer: int, sentences: Tensor, _: Tensor) -> None:
            added = fused.pop(layer)
            new, old = added.norm(dim=-1), (sentences[:, 1:] - added).norm(dim=-1)
            maps.fusion_share[layer] = (new / (new + old)).nan_to_num()

        for layer in set(chosen):
            block: Any = model.blocks[layer]
            watch(block.outer.attn.qkv, partial(weights, maps.outer, layer, block.outer.attn.heads))
            if block.inner is not None:
                watch(block.inner.attn.qkv, partial(weights, maps.inner, layer, block.inner.attn.heads))
                watch(block.fusion, partial(keep_fused, layer))
                watch(block.outer, partial(share, layer))
        model(images)
    maps.inner = {layer: each.unflatten(0, (len(images), *maps.grid)) for layer, each in maps.inner.items()}
    return maps


def outer_rollout(model: TNT, images: Tensor) -> Tensor:
    """Plain attention rollout (Abnar and Zuidema, 2020): (batch, rows, columns), summing to 1 per image."""
    maps = capture_attention(model, images)
    relevance = _class_token(maps)
    for layer in reversed(maps.outer):
        relevance = _pass_back(relevance, maps.outer[layer])
    return _sum_to_one(relevance[:, 1:].unflatten(1, maps.grid))


def word_rollout(model: TNT, images: Tensor) -> Tensor:
    """Rollout carried through the inner blocks: one value per word, summing to 1 per image.

    The result is laid out like the image, (batch, height / word_size, width / word_size). At each fusion
    a sentence hands its words, in equal parts, the share of its relevance that the fusion has in it.
    """
    maps, m = capture_attention(model, images), model.config.num_words
    sentences = _class_token(maps)
    words = sentences.new_zeros(len(images), *maps.grid, m)
    for layer in reversed(maps.outer):
        sentences = _pass_back(sentences, maps.outer[layer])
        if layer in maps.inner:
            handed = sentences[:, 1:] * maps.fusion_share[layer]
            sentences[:, 1:] -= handed
            words = _pass_back(words + handed.unflatten(1, maps.grid)[..., None] / m, maps.inner[layer])
    words = words + sentences[:, 1:].unflatten(1, maps.grid)[..., None] / m  # the first sentence tokens
    return _sum_to_one(word_map(words[..., None])[:, 0])


def _class_token(maps: AttentionMaps) -> Tensor:
    relevance = torch.zeros_like(maps.outer[0][:, 0, 0])
    relevance[:, 0] = 1
    return relevance


def _pass_back(relevance: Tensor, attention: Tensor) -> Tensor:
    """Half stays with each token, through the residual. Half goes where its heads look, on average."""
    looked_at = rearrange(relevance, "... query -> ... 1 query") @ attention.mean(dim=-3)
    return (relevance + looked_at.squeeze(-2)) / 2


def _sum_to_one(maps: Tensor) -> Tensor:
    return maps / maps.sum(dim=(1, 2), keepdim=True)
