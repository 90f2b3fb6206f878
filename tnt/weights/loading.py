"""`tnt.load`: locate, read, convert, work out the config, adapt."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from tnt._files import Document, StrPath, read_json
from tnt.model.config import TNTConfig
from tnt.model.network import TNT
from tnt.weights import native
from tnt.weights.adapt import build, check, require_same_layout
from tnt.weights.document import Described, differences, is_ours, parse
from tnt.weights.files import State, read_contents, state_in, weights_file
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
    found = _read(locate(source), ema)
    if is_ours(found.document):
        state, (config, untrained) = found.state, _described(found, source)
        if trained_size is not None and config.replace(img_size=trained_size).grid != config.grid:
            raise ValueError(f"{source} records img_size={config.img_size}: leave trained_size out")
    else:
        with naming(source):
            state = to_our_layout(found.state)
            config, untrained = _foreign_config(state, found.document, overrides, trained_size), None
    with naming(source):
        wanted = config.replace(**overrides)
        require_same_layout(config, wanted)
        return build(state, config, wanted, untrained)


class _Found(NamedTuple):
    state: State
    document: Document  # the JSON that describes the weights; empty if there is none
    header: Document | None  # the copy of it inside our weights files


def _read(path: Path, ema: bool | None) -> _Found:
    """Reads again if a save to the folder made a step meanwhile, so that the parts are of one model."""
    folder = path if path.is_dir() else path.parent
    while True:
        before = native.stamp(folder)
        try:
            found = _read_once(path, folder, ema)
        except (OSError, ValueError, RuntimeError):
            if native.stamp(folder) == before:
                raise
        else:
            if native.stamp(folder) == before:
                return found


def _read_once(path: Path, folder: Path, ema: bool | None) -> _Found:
    beside = folder / native.CONFIG
    described = path == folder or path.name in (native.WEIGHTS, "pytorch_model.bin")
    document = read_json(beside) if described and beside.exists() else {}
    weights = weights_file(folder, native.weights_in(folder, document)) if path == folder else path
    contents, header = read_contents(weights), native.embedded(weights)
    if isinstance(contents, dict) and contents.get("format") == "tnt-run":
        # A run's checkpoint. Its record of what is untrained is for the run's start.
        document = {**contents["config"], "untrained": None}
    elif header and document and path == folder and not is_ours(document):
        raise ValueError(
            f"{beside} does not describe the weights beside it, which tnt.save wrote: restore it, or load {weights}"
        )
    elif header and not (is_ours(document) and (path == folder or header.get("pair_id") == document.get("pair_id"))):
        document = header
    return _Found(state_in(contents, weights, ema), document, header)


def _described(found: _Found, source: StrPath) -> Described:
    """What config.json says. Of the hand edits that the weights' own copy shows, only class names are allowed."""
    described = parse(found.document, source)
    if found.header is None or found.header is found.document:
        return described
    if found.header.get("pair_id") != found.document.get("pair_id"):
        raise ValueError(f"the weights in {source} belong to another model than the {native.CONFIG} beside them")
    saved = parse(found.header, source)
    if edits := differences(saved.config, described.config, ignored=["class_names"]):
        with naming(source):
            check(found.state, described.config)
            raise ValueError(
                f"its {native.CONFIG} disagrees with its weights, which were saved with {'; '.join(edits)}. "
                "Only class names may be edited there: undo the edit, and pass other changes to tnt.load"
            )
    if described.untrained != saved.untrained:
        raise ValueError(f"the {native.CONFIG} in {source} disagrees with its weights on what is untrained")
    return described


def _foreign_config(state: State, timm: Document, overrides: dict[str, Any], trained_size: Size | None) -> TNTConfig:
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
