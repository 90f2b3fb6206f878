"""The small parts that the embeddings and blocks are made of."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from tnt.kernels.linear import linear
from tnt.model.config import Design, TNTConfig

# Fused CUDA attention fails from a batch of 65,536 (pytorch/pytorch#146704). The inner batch is
# images x sentences, so 335 images at 224 px would reach it.
MAX_ATTENTION_BATCH = 65_535


def learned_table(*shape: int) -> nn.Parameter:
    return nn.Parameter(nn.init.trunc_normal_(torch.empty(shape), std=0.02))


class Linear(nn.Linear):
    """The paper's FC: `nn.Linear` with the paper's initialisation and a faster product on CPUs."""

    def reset_parameters(self) -> None:
        nn.init.trunc_normal_(self.weight, std=0.02)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class Attention(nn.Module):
    """The paper's MSA, multi-head self-attention: (batch, tokens, dim) -> the same."""

    def __init__(self, dim: int, heads: int, qkv_bias: bool, drop_rate: float, attn_drop_rate: float) -> None:
        super().__init__()
        if dim < 1 or heads < 1 or dim % heads:
            raise ValueError(f"dim={dim} must be a positive multiple of heads={heads}")
        self.heads = heads
        self.attn_drop_rate = attn_drop_rate
        self.qkv = Linear(dim, 3 * dim, bias=qkv_bias)
        self.proj = Linear(dim, dim)
        self.drop = nn.Dropout(drop_rate)

    def forward(self, x: Tensor, queries: int | None = None) -> Tensor:
        """With `queries`, only that many tokens from the front attend and are returned."""
        q, k, v = split_heads(self.qkv(x), self.heads)
        mixed = attend(q[:, :, :queries], k, v, self.attn_drop_rate if self.training else 0.0)
        return self.drop(self.proj(rearrange(mixed, "batch head token dim -> batch token (head dim)")))


def split_heads(qkv: Tensor, heads: int) -> tuple[Tensor, ...]:
    """(batch, tokens, 3 dim) -> queries, keys and values, each (batch, heads, tokens, dim / heads)."""
    parts = rearrange(qkv, "batch token (qkv head dim) -> batch token qkv head dim", qkv=3, head=heads)
    return tuple(part.transpose(1, 2) for part in parts.unbind(2))


def attend(q: Tensor, k: Tensor, v: Tensor, dropout: float = 0.0) -> Tensor:
    """softmax(q k' / sqrt(dim)) v, in slices of the batch that every backend accepts."""
    # An exported graph cannot branch on its batch size.
    if torch.compiler.is_exporting() or q.shape[0] <= MAX_ATTENTION_BATCH:
        return F.scaled_dot_product_attention(q, k, v, dropout_p=dropout)
    slices = zip(*(part.split(MAX_ATTENTION_BATCH) for part in (q, k, v)), strict=True)
    return torch.cat([F.scaled_dot_product_attention(q, k, v, dropout_p=dropout) for q, k, v in slices])


class MLP(nn.Module):
    """FC, exact GELU, FC: (..., dim) -> the same."""

    def __init__(self, dim: int, hidden: int, drop_rate: float) -> None:
        super().__init__()
        self.fc1 = Linear(dim, hidden)
        self.act = nn.GELU()
        self.fc2 = Linear(hidden, dim)
        self.drop = nn.Dropout(drop_rate)

    def forward(self, x: Tensor) -> Tensor:
        return self.drop(self.fc2(self.drop(self.act(self.fc1(x)))))


class LayerScale(nn.Module):
    """A learned factor per channel, as some ViTs have on each branch: (..., dim) -> the same."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(dim))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight


class SqueezeExcite(nn.Module):
    """Rescales each channel by a gate computed from the mean token: (batch, tokens, dim) -> the same."""

    def __init__(self, dim: int, norm_eps: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(dim, eps=norm_eps)
        self.fc1 = Linear(dim, dim // 4)
        self.fc2 = Linear(dim // 4, dim)

    def forward(self, x: Tensor) -> Tensor:
        squeezed = self.norm(x.mean(dim=1, keepdim=True))
        return x + x * self.fc2(self.fc1(squeezed).relu()).tanh()


class WordsToSentence(nn.Module):
    """FC(flatten(words)), with the norms that the design puts around it: (..., m, c) -> (..., d).

    This is the fusion, and with `bias=True` it also makes the first sentence tokens.
    """

    def __init__(self, config: TNTConfig, design: Design, bias: bool) -> None:
        super().__init__()
        c, d, eps = config.inner_dim, config.outer_dim, config.norm_eps
        flat = config.num_words * c
        self.word_norm = nn.LayerNorm(c, eps=eps) if design == "legacy" else nn.Identity()
        self.flat_norm = nn.LayerNorm(flat, eps=eps) if design == "released" else nn.Identity()
        self.proj = Linear(flat, d, bias=bias)
        self.out_norm = nn.LayerNorm(d, eps=eps) if design == "released" else nn.Identity()

    def forward(self, words: Tensor) -> Tensor:
        flat = rearrange(self.word_norm(words), "... m c -> ... (m c)")
        return self.out_norm(self.proj(self.flat_norm(flat)))
