"""Reading tensors out of safetensors files and pickles, without running anything in them."""

import argparse
import pickle
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tnt._files import require_regular
from tnt._text import listing, log
from tnt._threads import taking_turns

State = dict[str, Tensor]

WEIGHT_SUFFIXES = (".safetensors", ".pt", ".pth", ".tar", ".bin")
_EMA_KEYS = ("state_dict_ema", "model_ema", "ema_state_dict", "ema")
_RAW_KEYS = ("state_dict", "model", "model_state_dict")


def read_tensors(path: Path, ema: bool | None = None) -> State:
    return state_in(read_contents(path), path, ema)


def read_contents(path: Path) -> object:
    """What the file holds, mapped rather than read into memory wherever the format allows."""
    if not _is_safetensors(path):
        return _unpickle(path)
    with _open(path) as file:
        return {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118


def state_in(contents: object, path: Path, ema: bool | None) -> State:
    state = _choose_weights(contents, path, ema)
    if not state or not all(isinstance(k, str) and isinstance(v, Tensor) for k, v in state.items()):
        raise ValueError(f"{path} holds no state dict: save model.state_dict(), or use tnt.save")
    # A view can claim any shape over one stored number, and would be expanded on loading.
    if hollow := [k for k, v in state.items() if v.nbytes > v.untyped_storage().nbytes()]:
        raise ValueError(f"{path} is damaged: {hollow[0]} claims more values than the file holds")
    return unwrapped(state)


def read_metadata(path: Path) -> dict[str, str]:
    if not _is_safetensors(path):
        return {}
    with _open(path) as file:
        return file.metadata() or {}


def unwrapped(state: State) -> State:
    """The state dict without what DistributedDataParallel, torch.compile and AveragedModel add."""
    bare = {re.sub(r"^(module\.)+", "", key.replace("_orig_mod.", "")): value for key, value in state.items()}
    if len(bare) < len(state):
        raise ValueError("the weights hold the same key twice, with and without a prefix such as 'module.'")
    bare.pop("n_averaged", None)
    return bare


def weights_file(folder: Path, usual: Path) -> Path:
    """`usual`, or an error that names what the folder holds instead."""
    if usual.exists():
        return usual
    others = sorted(file.name for file in folder.iterdir() if file.suffix in WEIGHT_SUFFIXES)
    advice = f"name one whole file of weights in it ({listing(others)})" if others else "give a saved model's folder"
    raise FileNotFoundError(f"{folder} holds no {usual.name}: {advice}")


def _is_safetensors(path: Path) -> bool:
    require_regular(path)
    # By content, since files in the hub's cache have no suffix: a length, then a JSON header.
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"


@contextmanager
def _utf8_name(path: Path) -> Iterator[str]:
    """A name for the file that compiled readers accept. Only POSIX has names that are not UTF-8."""
    with path.open("rb") as file:
        yield f"/dev/fd/{file.fileno()}" if re.search("[\udc80-\udcff]", str(path)) else str(path)


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with _utf8_name(path) as name, safe_open(name, "pt") as file:
            yield file
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated or damaged ({error}): get a whole copy") from None


def _unpickle(path: Path) -> object:
    try:
        # The authors' trainer stores its arguments beside the weights. A Namespace runs no code.
        with taking_turns("safe globals"), torch.serialization.safe_globals([argparse.Namespace]):
            if zipfile.is_zipfile(path) and path.suffix != ".safetensors":
                with _utf8_name(path) as name:
                    return torch.load(name, map_location="cpu", weights_only=True, mmap=True)
            with path.open("rb") as file:
                return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can raise anything
        refused = re.search(r"GLOBAL (\S+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and refused:
            raise ValueError(
                f"{path} holds a Python object ({refused[1]}) that could run code, so it was not loaded: "
                "save only the state dict, from the program that wrote it"
            ) from None
        raise ValueError(
            f"{path} is truncated, damaged or not a weights file: give the weights, or their folder"
        ) from error


def _choose_weights(contents: object, path: Path, ema: bool | None) -> dict[Any, Any]:
    if not isinstance(contents, dict):
        return {}
    averaged, raw = (
        next((contents[key] for key in keys if isinstance(contents.get(key), dict)), None)
        for keys in (_EMA_KEYS, _RAW_KEYS)
    )
    if averaged is None:
        if ema:
            raise ValueError(f"{path} holds no separate EMA weights: leave ema=True out")
        return contents if raw is None else raw
    if ema is False:
        log.warning("%s: took the raw weights, not the EMA weights", path)
        return raw or {}
    log.warning("%s: took the EMA weights; pass ema=False for the raw ones", path)
    return averaged
