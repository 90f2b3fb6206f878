"""Our own format: a folder with config.json and model.safetensors. docs/weights.md describes it."""

import hashlib
import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from safetensors.torch import save as serialize
from torch import nn

from tnt._files import StrPath, atomic, read_json, to_json
from tnt.model.config import TNTConfig
from tnt.model.network import TNT
from tnt.weights.adapt import check
from tnt.weights.card import write_card
from tnt.weights.files import WEIGHT_SUFFIXES, State, read_metadata, unwrapped
from tnt.weights.stock import require_stock

FORMAT_VERSION = 1
CONFIG = "config.json"
WEIGHTS = "model.safetensors"
PREVIOUS = ".previous.safetensors"


def save(model: nn.Module, folder: StrPath) -> None:
    """Writes the model, its class names and its preprocessing to `folder`, for `tnt.load`.

    A model saved there earlier is replaced, and stays whole if this call is interrupted.
    """
    config, state = config_and_state(model)
    folder = Path(folder).expanduser()
    if folder.suffix in WEIGHT_SUFFIXES and not folder.is_dir():
        raise ValueError(f"{folder} looks like a file, but a model is saved as a folder: leave the ending out")
    live = earlier_weights(folder)
    folder.mkdir(parents=True, exist_ok=True)
    document = describe(config)
    data = serialize({k: v.cpu().contiguous() for k, v in state.items()}, {"tnt": json.dumps(document)})

    # Two files cannot be replaced at once. So the earlier weights wait under another name, where
    # `weights_in` finds them for as long as the earlier config stands.
    with atomic(folder / CONFIG) as new_config:
        new_config.write_text(to_json(document, indent=2) + "\n", encoding="utf-8")
        with atomic(folder / WEIGHTS) as new_weights:
            new_weights.write_bytes(data)
            if live == folder / WEIGHTS and (folder / CONFIG).exists():
                os.replace(live, folder / PREVIOUS)
    (folder / PREVIOUS).unlink(missing_ok=True)
    write_card(folder, config, sum(tensor.numel() for tensor in state.values()))


def config_and_state(model: nn.Module) -> tuple[TNTConfig, State]:
    """All that makes up a model, also a compiled or distributed one. Raises if that would lose anything."""
    parts = model.modules() if isinstance(model, nn.Module) else ()
    network = next((part for part in parts if isinstance(part, TNT)), None)
    if network is None:
        raise TypeError(f"expected a TNT, got {type(model).__name__}")
    state = unwrapped(model.state_dict())
    try:
        check(state, network.config)
    except ValueError as error:
        raise ValueError(
            "the model's layers were changed, so its config no longer describes it. Merge any adapters, "
            f"and change the head with reset_classifier. In detail, {error}"
        ) from None
    require_stock(network, allow_hooks=True)
    return network.config, state


def describe(config: TNTConfig) -> dict[str, Any]:
    """The contents of config.json."""
    fields = asdict(config)
    return {
        "format": "tnt",
        "format_version": FORMAT_VERSION,
        "pair_id": hashlib.sha256(json.dumps(fields).encode()).hexdigest()[:16],
        "grid": config.grid,
        "config": fields,
    }


def is_ours(document: dict[str, Any]) -> bool:
    return document.get("format") == "tnt"


def parse(document: dict[str, Any], origin: object) -> TNTConfig:
    """The config in a document that `describe` wrote."""
    version = document.get("format_version")
    if not isinstance(version, int):
        raise ValueError(f"{origin} is damaged: its config has no format_version")
    if version != FORMAT_VERSION:
        raise ValueError(
            f"{origin} has format version {version!r}, and this release reads version {FORMAT_VERSION}: "
            "upgrade tnt-vision"
        )
    try:
        config = TNTConfig(**document["config"])
        if missing := asdict(config).keys() - document["config"].keys():
            raise KeyError(min(missing))
        if tuple(document["grid"]) != config.grid:
            raise ValueError(f"grid {document['grid']} does not fit img_size={config.img_size}")
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(f"{origin} holds no valid config: {cause}") from None
    return config


def embedded(weights: Path) -> dict[str, Any] | None:
    """The copy of config.json that our weights files carry in their header."""
    text = read_metadata(weights).get("tnt")
    return None if text is None else json.loads(text)


def weights_in(folder: Path, document: dict[str, Any]) -> Path:
    """The weights file that belongs to the folder's config."""
    previous = folder / PREVIOUS
    if previous.exists() and (embedded(previous) or document).get("pair_id") == document.get("pair_id"):
        return previous
    return folder / WEIGHTS


def earlier_weights(folder: Path) -> Path | None:
    """The weights of the model now in the folder. Raises if the files there are not ours to replace."""
    config, weights = folder / CONFIG, folder / WEIGHTS
    if config.exists() and is_ours(document := read_json(config)):
        weights = weights_in(folder, document)
    elif config.exists() or (weights.exists() and embedded(weights) is None):
        raise FileExistsError(f"{folder} holds a {CONFIG} or {WEIGHTS} from elsewhere: choose another folder")
    return weights if weights.exists() else None
