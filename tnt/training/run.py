"""A run's folder: its checkpoint, and the records made from it. docs/training.md describes the files."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from tnt._files import atomic, to_json, write_text
from tnt.weights import native

FORMAT_VERSION = 1
CHECKPOINT = "checkpoint.pt"
_RECORDS = ("run.json", "split.json", "metrics.jsonl", "curves.png", "confusion.png", "confusion.svg")
_FILES = (CHECKPOINT, native.CONFIG, native.WEIGHTS, native.PREVIOUS, *_RECORDS)


def open_run(folder: Path, resume: bool, overwrite: bool) -> dict[str, Any] | None:
    """The checkpoint to go on from, or None for a new run. Raises if that would replace anything unasked."""
    if resume and overwrite:
        raise ValueError("resume and overwrite contradict each other: choose one")
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file: a run needs a folder")
    native.earlier_weights(folder)
    if resume and (folder / CHECKPOINT).exists():
        return _read_checkpoint(folder / CHECKPOINT)
    if not overwrite and any((folder / name).exists() for name in _FILES):
        advice = "--resume to go on with it, or " if (folder / CHECKPOINT).exists() else ""
        raise FileExistsError(
            f"{folder} already holds a run or a model: choose another folder, or pass {advice}--overwrite"
        )
    return None


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / ".lock", timeout=0).acquire()
    except Timeout:
        raise FileExistsError(f"another process is training in {folder}") from None
    with held:
        yield


def clear(folder: Path) -> None:
    """Removes an earlier run's files, and nothing else."""
    for name in _FILES:
        (folder / name).unlink(missing_ok=True)


def write_checkpoint(folder: Path, contents: dict[str, Any]) -> None:
    buffer = io.BytesIO()  # torch.save reports a full disk as an obscure RuntimeError
    torch.save({"format": "tnt-run", "format_version": FORMAT_VERSION, **contents}, buffer)
    with atomic(folder / CHECKPOINT) as partial:
        partial.write_bytes(buffer.getbuffer())


def write_description(folder: Path, description: dict[str, Any], split: dict[str, Any]) -> None:
    write_text(folder / "run.json", to_json({"format_version": FORMAT_VERSION, **description}, indent=2) + "\n")
    write_text(folder / "split.json", to_json(split, indent=1) + "\n")


def write_metrics(folder: Path, history: list[dict[str, Any]]) -> None:
    write_text(folder / "metrics.jsonl", "".join(to_json(epoch) + "\n" for epoch in history))


def write_figures(folder: Path, history: list[dict[str, Any]], best: dict[str, Any], names: list[str]) -> None:
    from tnt.analysis.drawing import save_figure
    from tnt.training.figures import confusion_matrix, learning_curves

    save_figure(learning_curves(history), folder / "curves.png")
    for suffix in ("png", "svg"):
        figure = confusion_matrix(best["confusion"], names, as_text=suffix == "svg")
        save_figure(figure, folder / f"confusion.{suffix}")


def _read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        contents = torch.load(path, map_location="cpu", weights_only=True)
        version = contents["format_version"]
    except Exception as error:  # a damaged pickle can raise anything
        raise ValueError(f"{path} is damaged, or no checkpoint of a tnt run") from error
    if version != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this release reads {FORMAT_VERSION}: upgrade tnt-vision"
        )
    return contents
