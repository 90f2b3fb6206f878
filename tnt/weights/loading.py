"""`tnt.load`: locate, read, convert, work out the config, adapt."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tnt._files import StrPath, read_json
from tnt.model.config import TNTConfig
from tnt.model.network import TNT
from tnt.weights import native
from tnt.weights.adapt import build, require_same_layout
from tnt.weights.files import State, read_tensors, weights_file
from tnt.weights.foreign import timm_labels, timm_preprocessing, to_our_layout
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
        wanted = config.replace(**overrides)
        require_same_layout(config, wanted)
        return build(state, config, wanted)


def _find(path: Path) -> tuple[Path, dict[str, Any]]:
    """The weights file, and the JSON that describes it, which is empty if there is none."""
    is_folder = path.is_dir()
    beside = (path if is_folder else path.parent) / native.CONFIG
    described = is_folder or path.name in (native.WEIGHTS, "pytorch_model.bin")
    document = read_json(beside) if described and beside.exists() else {}
    weights = weights_file(path, native.weights_in(path, document)) if is_folder else path
    own = native.embedded(weights) or {}
    if native.is_ours(document):
        return weights, document if is_folder or own.get("pair_id") == document.get("pair_id") else own
    return weights, own or document


def _foreign_config(
    state: State, timm: dict[str, Any], overrides: dict[str, Any], trained_size: Size | None
) -> TNTConfig:
    """Reads the tensors, and the config.json that timm puts beside them if there is one."""
    recorded, arguments = timm.get("pretrained_cfg") or {}, timm.get("model_args") or {}
    names = {"num_heads_inner": "inner_heads", "num_heads_outer": "outer_heads", "first_stride": "word_size"}
    names |= {"patch_size": "patch_size"}
    told = {ours: arguments[theirs] for theirs, ours in names.items() if theirs in arguments} | overrides
    if timm.get("num_classes") and "head.weight" not in state and "num_classes" not in overrides:
        raise ValueError(f"head.weight is missing, though its config has {timm['num_classes']} classes")
    recorded_size = recorded.get("input_size", [0])[1:] or None
    config = infer_config(state, told, trained_size or arguments.get("img_size"), recorded_size)
    config = config.replace(**timm_preprocessing(recorded, config.in_chans))
    if "class_names" in overrides or overrides.get("num_classes", config.num_classes) != config.num_classes:
        return config
    return with_class_names(config, timm_labels(timm), known_imagenet=recorded.get("tag") == "in1k")


@contextmanager
def naming(source: StrPath) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot load {source}: {error}") from None
