"""The whole network: embeddings, L layers, a norm and a head."""

from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tnt.kernels import switch
from tnt.model import dispatch
from tnt.model.blocks import OuterBlock, TNTBlock
from tnt.model.config import TNTConfig
from tnt.model.embeddings import SentenceEmbedding, WordEmbedding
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
        self.word_embedding = WordEmbedding(config)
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
        """Logits from `forward_features`' result or, with `pre_logits`, the class token alone."""
        return features[:, 0] if pre_logits else self.head(features[:, 0])

    def _features(self, images: Tensor, class_token_alone: bool = False) -> Tensor:
        words, sentences = self._embed(images)
        *body, last = self.blocks
        for layer in (*body, last._class_token if class_token_alone else last):
            words, sentences = self._run(layer, words, sentences)
        return self.norm(sentences)

    def _embed(self, images: Tensor) -> tuple[Tensor, Tensor]:
        words = self.word_embedding(images)
        return words, self.drop(self.sentence_embedding(words))

    def _run(self, layer: Any, words: Tensor, sentences: Tensor) -> tuple[Tensor, Tensor]:
        if self.grad_checkpointing:
            return checkpoint(layer, words, sentences, use_reentrant=False)
        return layer(words, sentences)

    def _reads_class_token_alone(self) -> bool:
        """Whether nothing can see the last layer's other tokens, so that they need not be computed."""
        last: Any = self.blocks[-1]
        return (
            type(self) is TNT
            and "forward_features" not in self.__dict__
            and "forward_head" not in self.__dict__
            and dispatch.is_stock(last, TNTBlock)
            and dispatch.is_stock(last.outer, OuterBlock)
            and dispatch.is_stock(self.norm, nn.LayerNorm)
            and not dispatch.why_altered(last.outer)
            and not switch.why_plain()
        )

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


def new_head(config: TNTConfig) -> nn.Module:
    return Linear(config.outer_dim, config.num_classes) if config.num_classes else nn.Identity()
