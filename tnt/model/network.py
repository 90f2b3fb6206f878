"""The whole network: embeddings, L layers, a norm and a head."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tnt.kernels import switch
from tnt.model import dispatch
from tnt.model.blocks import OuterBlock, TNTBlock
from tnt.model.config import TNTConfig
from tnt.model.embeddings import SentenceEmbedding, WordEmbedding, word_map
from tnt.model.layers import Linear


class TNT(nn.Module):
    """Transformer in Transformer (Han et al., 2021).

    (batch, in_chans, height, width) -> (batch, num_classes), for any height and width.
    With `num_classes=0` the result is the class token, (batch, d).
    """

    def __init__(self, config: TNTConfig) -> None:
        super().__init__()
        if not isinstance(config, TNTConfig):
            raise TypeError(f"expected a TNTConfig, got {type(config).__name__}: use TNT(TNTConfig(...))")
        self.config = config
        self.grad_checkpointing = False
        self.word_embedding = WordEmbedding(config) if config.has_words else nn.Identity()
        self.sentence_embedding = SentenceEmbedding(config)
        self.drop = nn.Dropout(config.drop_rate)
        self.blocks = nn.ModuleList(TNTBlock(config, layer) for layer in range(config.depth))
        self.norm = nn.LayerNorm(config.outer_dim, eps=config.norm_eps)
        self.head = new_head(config)

    def forward(self, images: Tensor) -> Tensor:
        if self._reads_class_token_alone():
            return self.forward_head(self._features(images, class_token_alone=True))
        return self.forward_head(self.forward_features(images))

    def forward_features(self, images: Tensor) -> Tensor:
        """The last layer's normalised sentence tokens, (batch, 1 + n, d), the class token first."""
        return self._features(images)

    def forward_head(self, features: Tensor, pre_logits: bool = False) -> Tensor:
        """Logits from `forward_features`' result or, with `pre_logits`, what the head would read."""
        if features.ndim != 3:
            raise ValueError(f"expected features of shape (batch, tokens, d), got {tuple(features.shape)}")
        pooled = pool(features, self.config)
        return pooled if pre_logits else self.head(pooled)

    def forward_intermediates(
        self,
        x: Tensor,
        indices: int | Sequence[int] | None = None,
        return_prefix_tokens: bool = False,
        norm: bool = False,
        stop_early: bool = False,
        output_fmt: str = "NCHW",
        intermediates_only: bool = False,
        return_words: bool = False,
    ) -> Any:
        """`forward_features`' result and a list of sentence maps, (batch, d, rows, columns), shallowest first.

        Args:
            indices: The layers, from 0 or from the end; or how many of the last; or None for all.
            return_prefix_tokens: Make each entry a tuple, with the class token, (batch, 1, d), second.
            norm: Apply the last norm to the sentences.
            stop_early: Run no layer beyond the last one asked for.
            output_fmt: "NLC" gives (batch, positions, channels) in place of maps.
            intermediates_only: Return the list alone.
            return_words: Make each entry a tuple, with the word map, (batch, c, height / s, width / s), last.
        """
        if output_fmt not in ("NCHW", "NLC"):
            raise ValueError(f"output_fmt must be 'NCHW' or 'NLC', got {output_fmt!r}")
        if return_words and not self.config.has_words:
            raise ValueError("this model is a plain ViT, so it has no words")
        layers = select_layers(indices, len(self.blocks))
        words, sentences = self._embed(x)
        rows = -(-x.shape[2] // self.config.patch_size)
        entries = []
        for layer, block in enumerate(self.blocks):
            if layer > max(layers) and (stop_early or intermediates_only):
                break
            words, sentences = self._run(block, words, sentences)
            if layer in layers:
                tokens = self.norm(sentences) if norm else sentences
                maps = [rearrange(tokens[:, 1:], "b (row col) d -> b d row col", row=rows)]
                maps += [word_map(words)] if return_words else []
                entry = [each.contiguous() if output_fmt == "NCHW" else each.flatten(2).mT for each in maps]
                entry[1:1] = [tokens[:, :1]] if return_prefix_tokens else []
                entries.append(tuple(entry) if len(entry) > 1 else entry[0])
        return entries if intermediates_only else (self.norm(sentences), entries)

    def _features(self, images: Tensor, class_token_alone: bool = False) -> Tensor:
        words, sentences = self._embed(images)
        *body, last = self.blocks
        for layer in (*body, last._class_token if class_token_alone else last):
            words, sentences = self._run(layer, words, sentences)
        return self.norm(sentences)

    def _embed(self, images: Tensor) -> tuple[Tensor, Tensor]:
        words = self.word_embedding(images)
        return words, self.drop(self.sentence_embedding(words, images))

    def _run(self, layer: Any, words: Tensor, sentences: Tensor) -> tuple[Tensor, Tensor]:
        if self.grad_checkpointing:
            return checkpoint(layer, words, sentences, use_reentrant=False)
        return layer(words, sentences)

    def _reads_class_token_alone(self) -> bool:
        """Whether nothing can see the last layer's other tokens, so that they need not be computed."""
        last: Any = self.blocks[-1]
        return (
            self.config.pool == "token"
            and not self._overrides("forward_features", "forward_head")
            and dispatch.is_stock(last, TNTBlock)
            and dispatch.is_stock(last.outer, OuterBlock)
            and dispatch.is_stock(self.norm, nn.LayerNorm)
            and not dispatch.why_altered(last.outer)
            and not switch.why_plain()
        )

    def _overrides(self, *methods: str) -> bool:
        return any(name in self.__dict__ or getattr(type(self), name) is not getattr(TNT, name) for name in methods)

    def reset_classifier(self, num_classes: int) -> None:
        """Puts a new, untrained head in place and forgets the class names. 0 removes the head."""
        self.config = self.config.replace(num_classes=num_classes, class_names=None)
        self.head = new_head(self.config).to(self.sentence_embedding.class_token).train(self.training)

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        """Recomputes each layer in the backward pass instead of keeping its activations."""
        self.grad_checkpointing = enable

    def no_weight_decay(self) -> set[str]:
        """Names of the norms, biases, position tables and class token."""
        return {name for name, p in self.named_parameters() if p.ndim <= 1 or name.endswith(".position")}

    def parameter_groups(self, lr: float, weight_decay: float = 0.05, layer_decay: float = 1.0) -> list[dict[str, Any]]:
        """The trainable parameters, grouped for an optimiser.

        The last norm and the head learn at `lr`. Each layer below them, and at last the embeddings,
        learn at `layer_decay` times the rate of the one above.
        """
        if layer_decay <= 0:
            raise ValueError(f"layer_decay must be above 0, got {layer_decay}")
        exempt, top = self.no_weight_decay(), len(self.blocks) + 1
        groups: dict[tuple[float, float], list[nn.Parameter]] = {}
        for name, parameter in self.named_parameters():
            if not parameter.requires_grad:
                continue
            part, index = [*name.split("."), ""][:2]
            level = int(index) + 1 if part == "blocks" else 0 if part.endswith("_embedding") else top
            settings = (lr * layer_decay ** (top - level), 0.0 if name in exempt else weight_decay)
            groups.setdefault(settings, []).append(parameter)
        return [{"params": ps, "lr": rate, "weight_decay": decay} for (rate, decay), ps in groups.items()]


def pool(features: Tensor, config: TNTConfig) -> Tensor:
    token = features[:, 0]
    return token if config.pool == "token" else torch.cat([token, features[:, 1:].mean(dim=1)], dim=1)


def new_head(config: TNTConfig) -> nn.Module:
    return Linear(config.pooled_dim, config.num_classes) if config.num_classes else nn.Identity()


def select_layers(indices: int | Sequence[int] | None, depth: int) -> list[int]:
    """As in timm: None is all layers, an integer the last so many, and negative indices count from the end."""
    if indices is None or not isinstance(indices, Iterable):
        count = depth if indices is None else indices
        if not 0 < count <= depth:
            raise ValueError(f"cannot take the last {count} of {depth} layers")
        return list(range(depth - count, depth))
    if len(indices) == 0 or not all(-depth <= index < depth for index in indices):
        raise ValueError(f"layers must be from {-depth} to {depth - 1}, got {indices}")
    return [index % depth for index in indices]
