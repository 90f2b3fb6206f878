"""From pixels to words, and from words to the first sentence tokens."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from tnt.model.checks import check_images, check_words, warn_of_unread_pixels
from tnt.model.config import TNTConfig
from tnt.model.layers import WordsToSentence, learned_table
from tnt.model.stem import WordStem
from tnt.model.tracing import traced_whole


class WordEmbedding(nn.Module):
    """Cuts images into sentences and words, embeds each word and adds its position.

    (batch, in_chans, height, width) -> (batch, rows, columns, m, c)

    Any height and width work: the right and bottom are padded with zeros to whole sentences.
    The m words of a sentence are in row order.
    """

    def __init__(self, config: TNTConfig) -> None:
        super().__init__()
        self.in_chans = config.in_chans
        self.patch_size = config.patch_size
        self.words_per_side = config.words_per_side
        self.each_patch_alone = config.design == "released" and not config.word_stem
        self.proj = WordStem(config) if config.word_stem else _one_convolution(config)
        self.position = learned_table(config.num_words, config.inner_dim) if config.word_pos else None
        if not next(self.parameters()).is_meta:
            warn_of_unread_pixels(config)

    @traced_whole
    def forward(self, images: Tensor) -> Tensor:
        p, side = self.patch_size, self.words_per_side
        images = whole_patches(images, self.in_chans, p)
        if self.each_patch_alone:
            rows, cols = images.shape[2] // p, images.shape[3] // p
            patches = rearrange(images, "b rgb (row y) (col x) -> (b row col) y x rgb", y=p, x=p)
            words = self.proj(patches.permute(0, 3, 1, 2))  # channels last, as the words will be
            words = rearrange(words, "(b row col) c y x -> b row col (y x) c", row=rows, col=cols)
        else:
            words = rearrange(self.proj(images), "b c (row y) (col x) -> b row col (y x) c", y=side, x=side)
        return words if self.position is None else words + self.position


def _one_convolution(config: TNTConfig) -> nn.Conv2d:
    # A convolution whose kernel equals its stride is the paper's FC(flatten(word)).
    kernel, padding = (config.word_size, 0) if config.design == "paper" else (7, 3)
    proj = nn.Conv2d(config.in_chans, config.inner_dim, kernel, config.word_size, padding)
    if config.design == "paper":
        nn.init.trunc_normal_(proj.weight, std=0.02)
        nn.init.zeros_(proj.get_parameter("bias"))
    return proj


class SentenceEmbedding(nn.Module):
    """Starts the sentence tokens, puts the class token first and adds their positions.

    (batch, rows, columns, m, c) -> (batch, 1 + rows * columns, d)

    With `patch_projection` the tokens start from the images, as a ViT's do, so pass those too.
    The position table is interpolated when the grid differs from the config's.
    Registers, which have no positions, come between the class token and the sentences.
    """

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle from the first release has no registers."""
        super().__setstate__(state if "registers" in state["_parameters"] else {"registers": None, **state})

    def __init__(self, config: TNTConfig) -> None:
        super().__init__()
        self.grid, self.antialias = config.grid, config.antialias_positions
        self.word_shape = (config.num_words, config.inner_dim)
        self.in_chans, self.patch_size = config.in_chans, config.patch_size
        d, p, paper, vit = config.outer_dim, config.patch_size, config.design == "paper", config.patch_projection
        self.from_pixels = nn.Conv2d(config.in_chans, d, p, stride=p) if vit else None
        self.from_words = None if paper or vit else WordsToSentence(config, "released", bias=True)
        self.class_token = nn.Parameter(torch.zeros(d)) if paper else learned_table(d)
        self.position = learned_table(1 + self.grid[0] * self.grid[1], d) if config.sentence_pos else None
        self.registers = learned_table(config.registers, d) if config.registers else None

    @traced_whole
    def forward(self, words: Tensor, images: Any = None) -> Tensor:
        if self.from_pixels is not None:
            plane = self.from_pixels(whole_patches(images, self.in_chans, self.patch_size)).permute(0, 2, 3, 1)
        else:
            check_words(words, self.word_shape)
            zeros = (*words.shape[:3], len(self.class_token))
            plane = words.new_zeros(zeros) if self.from_words is None else self.from_words(words)
        batch, rows, cols, _ = plane.shape
        sentences = torch.cat([self.class_token.expand(batch, 1, -1), plane.flatten(1, 2)], dim=1)
        if self.position is not None:
            sentences = sentences + resize_positions(self.position, self.grid, (rows, cols), self.antialias)
        if self.registers is None:
            return sentences
        return torch.cat([sentences[:, :1], self.registers.expand(batch, -1, -1), sentences[:, 1:]], dim=1)


def whole_patches(images: Tensor, in_chans: int, p: int) -> Tensor:
    check_images(images, in_chans)
    height, width = images.shape[-2:]
    return F.pad(images, (0, -width % p, 0, -height % p)) if height % p or width % p else images


def word_map(words: Tensor) -> Tensor:
    """Puts each word where its pixels are: (batch, rows, columns, m, c) -> (batch, c, height / s, width / s)."""
    return rearrange(words, "b row col (y x) c -> b c (row y) (col x)", y=math.isqrt(words.shape[3]))


def resize_positions(table: Tensor, grid: tuple[int, int], new_grid: tuple[int, int], antialias: bool) -> Tensor:
    """Interpolates a (1 + rows * columns, d) table. The class token's row stays as it is."""
    if new_grid == grid:
        return table
    dtype = torch.promote_types(table.dtype, torch.float32)
    plane = table[1:].to(dtype).unflatten(0, grid)
    # Interpolating an identity gives each axis's weights. The table then needs only products and sums,
    # whose gradients compile for any size, as antialiased interpolation's own does not.
    for old, new in zip(grid, new_grid, strict=True):
        identity = torch.eye(old, dtype=dtype, device=table.device)[None, None]
        weights = F.interpolate(identity, size=(new, old), mode="bicubic", antialias=antialias)[0, 0]
        plane = (weights[:, :, None, None] * plane).sum(dim=1).transpose(0, 1)
    return torch.cat([table[:1], plane.flatten(0, 1).to(table.dtype)])
