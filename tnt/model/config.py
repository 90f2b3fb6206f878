"""Everything that describes a TNT apart from its weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Integral, Real
from typing import Any, Literal, get_args

Design = Literal["paper", "released", "legacy"]
Pool = Literal["token", "token+mean"]
Interpolation = Literal["bicubic", "bilinear", "nearest"]


@dataclass(frozen=True, kw_only=True)
class TNTConfig:
    """The sizes and options of a TNT. The defaults are TNT-S.

    The comments give each size's letter in the paper. docs/architecture.md explains the options.
    """

    img_size: int | tuple[int, int] = 224  # (height, width) that the sentence table is stored for
    patch_size: int = 16  # p, the side of a sentence in pixels
    word_size: int = 4  # s, the side of a word in pixels
    in_chans: int = 3
    num_classes: int = 1000  # 0 leaves the head out
    depth: int = 12  # L
    inner_dim: int = 24  # c
    inner_heads: int = 4
    outer_dim: int = 384  # d
    outer_heads: int = 6
    mlp_ratio: float = 4.0
    inner_mlp_ratio: float | None = None  # None follows mlp_ratio
    qkv_bias: bool = False
    norm_eps: float = 1e-5

    design: Design = "released"
    inner_layers: tuple[int, ...] | None = None  # layers with an inner block, from 0; None is all
    word_pos: bool = True
    sentence_pos: bool = True
    squeeze_excite: bool = False

    # What it takes to compute a pretrained ViT exactly.
    patch_projection: bool = False  # the first sentence tokens are a linear map of the patch's pixels
    layer_scale: bool = False  # a learned factor per channel on each outer branch
    pool: Pool = "token"  # what the head reads: the class token, or that beside the mean sentence
    antialias_positions: bool = True  # how the sentence table is resized: as in timm, or as in transformers

    drop_rate: float = 0.0
    attn_drop_rate: float = 0.0
    drop_path_rate: float = 0.0  # at the last layer; it grows linearly from 0

    # How a photo becomes an input, and what the logits mean. The network reads none of these.
    mean: tuple[float, ...] = (0.5,)  # one value, or one per channel
    std: tuple[float, ...] = (0.5,)
    crop_fraction: float = 0.9
    keep_aspect: bool = True  # False stretches the photo to img_size / crop_fraction before the crop
    interpolation: Interpolation = "bicubic"
    class_names: tuple[str, ...] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for name in (each.name for each in fields(self)):
            value = _canonical(getattr(self, name))
            object.__setattr__(self, name, value)
            holds, expected = _RULES[name]
            if not holds(value):
                raise ValueError(f"{name} must be {expected}, got {value!r:.80}")
        if self.inner_layers is not None:
            object.__setattr__(self, "inner_layers", tuple(sorted(set(self.inner_layers))))
        self._check_relations()

    @property
    def input_size(self) -> tuple[int, int]:
        """`img_size` as (height, width)."""
        return self.img_size if isinstance(self.img_size, tuple) else (self.img_size, self.img_size)

    @property
    def grid(self) -> tuple[int, int]:
        """Rows and columns of sentences at `img_size`."""
        height, width = self.input_size
        return math.ceil(height / self.patch_size), math.ceil(width / self.patch_size)

    @property
    def words_per_side(self) -> int:
        """Words along one side of a sentence."""
        return math.ceil(self.patch_size / self.word_size)

    @property
    def num_words(self) -> int:
        """m, the words in one sentence."""
        return self.words_per_side**2

    @property
    def labels(self) -> tuple[str, ...]:
        """`class_names`, or the indices as text if the classes have no names."""
        return self.class_names or tuple(str(index) for index in range(self.num_classes))

    @property
    def has_words(self) -> bool:
        """False only for a plain ViT, where nothing would read them."""
        return not (self.patch_projection and self.inner_layers == ())

    @property
    def pooled_dim(self) -> int:
        """The width of what the head reads."""
        return self.outer_dim * (1 if self.pool == "token" else 2)

    def has_inner(self, layer: int) -> bool:
        """Whether this layer, counted from 0, has an inner block and a fusion."""
        return self.inner_layers is None or layer in self.inner_layers

    def replace(self, **changes: Any) -> "TNTConfig":
        """A copy with some fields changed. Names and statistics that no longer fit are reset."""
        if unknown := sorted(changes.keys() - _RULES.keys()):
            raise ValueError(f"{', '.join(unknown)}: no such TNTConfig field. Use {', '.join(_RULES)}")
        changes = {name: _canonical(value) for name, value in changes.items()}
        if isinstance(changes.get("class_names"), tuple):
            changes.setdefault("num_classes", len(changes["class_names"]))
        if changes.get("num_classes", self.num_classes) != self.num_classes:
            changes.setdefault("class_names", None)
        if changes.get("in_chans", self.in_chans) != self.in_chans:
            changes.setdefault("mean", (sum(self.mean) / len(self.mean),))
            changes.setdefault("std", (sum(self.std) / len(self.std),))
        return replace(self, **changes)

    def _check_relations(self) -> None:
        multiples = {"inner_dim": "inner_heads", "outer_dim": "outer_heads", "patch_size": "word_size"}
        if self.patch_projection and self.design == "released" and self.word_size < self.patch_size:
            del multiples["patch_size"]  # the ViT fixes the patch, 14 in DINOv2, and the last words are cut short
        for whole, part in multiples.items():
            if getattr(self, whole) % getattr(self, part):
                raise ValueError(f"{whole}={getattr(self, whole)} must be a multiple of {part}={getattr(self, part)}")
        if self.inner_layers and self.inner_layers[-1] >= self.depth:
            raise ValueError(
                f"inner_layers={self.inner_layers} does not fit depth={self.depth}: "
                f"use indices from 0 to {self.depth - 1}"
            )
        if self.design == "paper" and self.inner_layers == () and not self.patch_projection:
            raise ValueError(
                "design='paper' with inner_layers=() would never see the image, since its sentences "
                "start at zero: keep an inner layer or use design='released'"
            )
        inner_ratio = self.inner_mlp_ratio or self.mlp_ratio
        if min(self.outer_dim * self.mlp_ratio, self.inner_dim * inner_ratio) < 1:
            raise ValueError(f"mlp_ratio={min(self.mlp_ratio, inner_ratio)} leaves an MLP empty: raise it")
        if self.squeeze_excite and self.outer_dim < 4:
            raise ValueError(f"squeeze_excite needs outer_dim of at least 4, got {self.outer_dim}")
        for name in ("mean", "std"):
            if len(getattr(self, name)) not in (1, self.in_chans):
                raise ValueError(f"{name}={getattr(self, name)} needs 1 or in_chans={self.in_chans} values")
        if self.class_names is not None and len(self.class_names) != self.num_classes:
            raise ValueError(
                f"{len(self.class_names)} class_names were given for num_classes={self.num_classes}: "
                "give one name per class, or None"
            )


def _canonical(value: Any) -> Any:
    """Lists become tuples and NumPy scalars Python's own, so that configs hash, compare and save."""
    if isinstance(value, bool):
        return value
    if isinstance(value, str):
        return str(value)
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if hasattr(value, "tolist"):
        return _canonical(value.tolist())
    if isinstance(value, set | frozenset) and all(isinstance(each, Integral) for each in value):
        value = sorted(value)  # layer indices. Names in a set or a dict have no order to rely on
    return tuple(map(_canonical, value)) if isinstance(value, Sequence) else value


def _whole(value: Any, least: int = 1) -> bool:
    return type(value) is int and value >= least


def _number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _positive(value: Any) -> bool:
    return _number(value) and value > 0


def _each(value: Any, holds: Any) -> bool:
    return isinstance(value, tuple) and all(map(holds, value))


_SIZE = (_whole, "a positive integer")
_POSITIVE = (_positive, "a positive number")
_FLAG = (lambda v: isinstance(v, bool), "True or False")
_RATE = (lambda v: _number(v) and 0 <= v < 1, "at least 0 and below 1")
_RULES: dict[str, tuple[Any, str]] = {
    "img_size": (
        lambda v: _whole(v) or (_each(v, _whole) and len(v) == 2),
        "a positive integer or (height, width)",
    ),
    **dict.fromkeys(("patch_size", "word_size", "in_chans", "depth"), _SIZE),
    **dict.fromkeys(("inner_dim", "inner_heads", "outer_dim", "outer_heads"), _SIZE),
    "num_classes": (lambda v: _whole(v, 0), "an integer from 0"),
    **dict.fromkeys(("mlp_ratio", "norm_eps"), _POSITIVE),
    "inner_mlp_ratio": (lambda v: v is None or _positive(v), "a positive number or None"),
    "design": (lambda v: v in get_args(Design), f"one of {get_args(Design)}"),
    "inner_layers": (
        lambda v: v is None or _each(v, lambda index: _whole(index, 0)),
        "a sequence of layer indices from 0, or None for all",
    ),
    **dict.fromkeys(("qkv_bias", "word_pos", "sentence_pos", "squeeze_excite"), _FLAG),
    **dict.fromkeys(("patch_projection", "layer_scale", "antialias_positions", "keep_aspect"), _FLAG),
    "pool": (lambda v: v in get_args(Pool), f"one of {get_args(Pool)}"),
    **dict.fromkeys(("drop_rate", "attn_drop_rate", "drop_path_rate"), _RATE),
    "mean": (lambda v: _each(v, _number), "a sequence of numbers"),
    "std": (lambda v: _each(v, _positive), "a sequence of positive numbers"),
    "crop_fraction": (lambda v: _positive(v) and v <= 1, "above 0 and at most 1"),
    "interpolation": (lambda v: v in get_args(Interpolation), f"one of {get_args(Interpolation)}"),
    "class_names": (
        lambda v: v is None or _each(v, lambda name: isinstance(name, str)),
        "a sequence of strings, or None",
    ),
}
