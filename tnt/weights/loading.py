"""`tnt.load`: locate, read, convert, work out the config, adapt."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tnt._files import StrPath, read_json
from tnt.model.config import TNTConfig
from tnt.model.network import TNT
from tnt.weights import native
from tnt.weights.adapt import build
from tnt.weights.files import State, read_tensors
from tnt.weights.foreign import timm_preprocessing, to_our_layout
from tnt.weights.hub import locate
from tnt.weights.infer import Size, infer_config, with_class_names


def load(source: StrPath, *, ema: bool | None = None, trained_size: Size | None = None, **overrides: Any) -> TNT:
    """Loads a file, folder or hub id saved by this library, timm, the authors or mmpretrain.

    Args:
        ema: Which weights to take from a training checkpoint. The default is the EMA if there is one.
        trained_size: The image size that a foreign file was trained at, if that was not square.
        overrides: `TNTConfig` fields. `num_classes`, `in_chans` and `img_size` adapt the weights.

    Returns:
        The model, on the CPU and in eval mode.
    """
    weights, document = _find(locate(source))
    if native.is_ours(document):
        config = native.parse(document, source)
        state = read_tensors(weights, ema)
        if (native.embedded(weights) or document).get("pair_id") != document.get("pair_id"):
            raise ValueError(f"{weights} belongs to another model than the {native.CONFIG} beside it")
    else:
        state = read_tensors(weights, ema)
        with naming(source):
            state = to_our_layout(state)
            config = _foreign_config(state, document, overrides, trained_size)
    with naming(source):
        return build(state, config, config.replace(**overrides))


def _find(path: Path) -> tuple[Path, dict[str, Any]]:
    """The weights file, and the JSON that describes it, which is empty if there is none."""
    if not path.is_dir():
        return path, native.embedded(path) or {}
    document = read_json(path / native.CONFIG) if (path / native.CONFIG).exists() else {}
    weights = native.weights_in(path, document)
    if not weights.exists():
        raise FileNotFoundError(f"{path} holds no {native.WEIGHTS}: give a saved model's folder, or a file")
    return weights, document if native.is_ours(document) else native.embedded(weights) or document


def _foreign_config(
    state: State, timm: dict[str, Any], overrides: dict[str, Any], trained_size: Size | None
) -> TNTConfig:
    """Reads the tensors, and the config.json that timm puts beside them if there is one."""
    recorded = timm.get("pretrained_cfg", {})
    config = infer_config(state, overrides, trained_size or _recorded_size(state, recorded))
    config = config.replace(**timm_preprocessing(recorded, config.in_chans))
    if "class_names" in overrides or overrides.get("num_classes", config.num_classes) != config.num_classes:
        return config
    return with_class_names(config, timm.get("label_names"), known_imagenet=recorded.get("tag") == "in1k")


def _recorded_size(state: State, recorded: dict[str, Any]) -> Size | None:
    """timm's input size. It keeps the pretrained one when a model is resized, so check it first."""
    _, height, width = recorded.get("input_size", (0, 0, 0))
    table = state.get("sentence_embedding.position")
    if table is None or table.shape[:1] != (1 + (height // 16) * (width // 16),) or not height:
        return None
    return height if height == width else (height, width)


@contextmanager
def naming(source: StrPath) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot load {source}: {error}") from None
