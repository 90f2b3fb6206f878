"""`tnt.optimize`: an inference-only copy of a model. docs/performance.md lists what it does."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from tnt.deploy.products import Product
from tnt.kernels import inference, inner_block, switch
from tnt.model import dispatch
from tnt.model.embeddings import check_images
from tnt.model.layers import attend, split_heads
from tnt.model.network import TNT, pool
from tnt.model.stock import require_stock
from tnt.weights.native import config_and_state

# Images pass through in groups of about this many token values, which bounds the memory of a large batch.
_GROUP_VALUES = 1_000_000


def optimize(model: TNT, dtype: torch.dtype = torch.float32) -> "OptimizedTNT":
    """A faster copy of `model` for inference, on the same device, for any batch and image size.

    It takes images of any floating-point dtype, multiplies in `dtype`, and returns float32.
    It has no gradients, cannot be moved or saved, and does not follow later changes to `model`.
    """
    if dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise ValueError(f"dtype must be torch.float32, torch.bfloat16 or torch.float16, got {dtype!r}")
    require_stock(model)
    config_and_state(model)  # raises if a layer was resized
    with torch.no_grad():
        return OptimizedTNT(model, dtype).eval()


class OptimizedTNT(nn.Module):
    """What `tnt.optimize` returns. Call it like the model; `config` is the model's."""

    def __init__(self, model: TNT, dtype: torch.dtype) -> None:
        super().__init__()
        self.config = model.config
        self.word_embedding = _frozen(model.word_embedding)
        self.sentence_embedding = _frozen(model.sentence_embedding)
        last = len(model.blocks) - 1 if self.config.pool == "token" else None
        self.layers = [_Layer(block, dtype, last=index == last) for index, block in enumerate(model.blocks)]
        self.norm = _frozen(model.norm)
        self.head = _frozen(model.head)

    @torch.no_grad()
    @torch.compiler.disable
    def forward(self, images: Tensor) -> Tensor:
        if reason := switch.why_watched():
            raise TypeError(f"an optimised model cannot run while {reason}: use the model itself")
        check_images(images, self.config.in_chans)
        tokens = images.shape[2] * images.shape[3] / self.config.patch_size**2 + 1
        group = max(1, int(_GROUP_VALUES / tokens / self.config.outer_dim) if images.is_cpu else len(images))
        with torch.autocast(images.device.type, enabled=False):
            return torch.cat([self._run(part) for part in images.float().split(group)])

    def _run(self, images: Tensor) -> Tensor:
        words = self.word_embedding(images)
        sentences = self.sentence_embedding(words, images).contiguous()
        for layer in self.layers:
            words, sentences = layer(words, sentences)
        return self.head(pool(self.norm(sentences), self.config))

    def state_dict(self, *_: Any, **__: Any) -> Any:
        raise TypeError("an optimised model has no state dict: save or load the model itself")

    load_state_dict = state_dict

    def _apply(self, *_: Any, **__: Any) -> Any:
        raise TypeError("an optimised model cannot be moved or cast: do that first, then call tnt.optimize")


class _Layer:
    """A `TNTBlock`. The words and the sentences stay in float32; only the products use `dtype`."""

    def __init__(self, block: Any, dtype: torch.dtype, last: bool) -> None:
        outer, fusion = block.outer, block.fusion
        device = outer.norm1.weight.device
        fast = not switch.why_plain(torch.empty(0, device=device))
        self.inner = None if block.inner is None else _frozen(block.inner)
        self.kernel_arguments = None
        if self.inner is not None:
            inner = self.inner
            if not dispatch.why_plain(inner, torch.empty(0, *block.word_shape, device=device)):
                settings = (inner.attn.heads, inner.norm1.eps, inner.norm2.eps)
                self.kernel_arguments = (None, dispatch.kernel_parameters(inner), *settings)
            norm = next((n for n in (fusion.word_norm, fusion.flat_norm) if isinstance(n, nn.LayerNorm)), None)
            self.fusion = Product(fusion.proj, dtype, fast, norm)
            self.fusion_norm = _frozen(fusion.out_norm)
        self.qkv = Product(outer.attn.qkv, dtype, fast, outer.norm1)
        self.proj = Product(outer.attn.proj, dtype, fast, scale=outer.scale1)
        self.fc1 = Product(outer.mlp.fc1, dtype, fast, outer.norm2, gelu=True)
        self.fc2 = Product(outer.mlp.fc2, dtype, fast, scale=outer.scale2)
        self.excite = None if isinstance(outer.excite, nn.Identity) else _frozen(outer.excite)
        self.heads = outer.attn.heads
        # The head reads only the class token, unless squeeze and excitation averages over them all.
        self.class_token_only = last and self.excite is None

    def __call__(self, words: Tensor, sentences: Tensor) -> tuple[Tensor, Tensor]:
        if self.inner is not None:
            if self.kernel_arguments is None:
                words = self.inner(words)
            else:
                words = inner_block.run(words.flatten(0, 2), *self.kernel_arguments).view(words.shape)
            sentences[:, 1:] += self.fusion_norm(self.fusion(words.flatten(3).flatten(1, 2)).float())
        qkv = self.qkv(sentences)
        if self.class_token_only:
            sentences = sentences[:, :1].contiguous()
        self.proj.add_to(sentences, self._attend(qkv, queries=sentences.shape[1]))
        if self.excite is None:
            self.fc2.add_to(sentences, self.fc1(sentences))
        else:
            sentences += self.excite(self.fc2(self.fc1(sentences)).float())
        return words, sentences

    def _attend(self, qkv: Tensor, queries: int) -> Tensor:
        if self.qkv.use_kernel:
            return inference.attention(qkv, self.heads, queries)
        q, k, v = split_heads(qkv, self.heads)
        return attend(q[:, :, :queries], k, v).transpose(1, 2).flatten(2)


def _frozen(module: nn.Module) -> Any:
    return copy.deepcopy(module).float().eval().requires_grad_(False)
