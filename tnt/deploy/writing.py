"""Predictions as files: a table for spreadsheets, masks, and embeddings."""

import csv
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from tnt._files import atomic
from tnt._text import listing, log, printable
from tnt.data.folders import nfc
from tnt.tasks._base import Cells


def write_csv(path: Path, rows: Sequence[tuple[str, Cells]]) -> None:
    """Text is quoted, and gets an apostrophe where a spreadsheet would take it for a formula."""
    columns = list(rows[0][1]) if rows else []
    table: list[list[str | float]] = [["path", *columns], *([name, *cells.values()] for name, cells in rows)]
    table = [[_as_text(cell) if isinstance(cell, str) else cell for cell in row] for row in table]
    is_ascii = all(str(cell).isascii() for row in table for cell in row)
    path.parent.mkdir(parents=True, exist_ok=True)
    # Excel takes a file for UTF-8 only if it has the mark.
    with atomic(path) as partial, partial.open("w", newline="", encoding="ascii" if is_ascii else "utf-8-sig") as file:
        csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(table)


def _as_text(text: str) -> str:
    text = printable(text)
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def write_embeddings(path: Path, names: Sequence[str], vectors: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic(path) as partial, partial.open("wb") as file:
        np.savez(file, paths=np.array(names, str), embeddings=vectors)


def mask_paths(photos: Sequence[str], folder: Path, overlays: bool) -> dict[str, list[Path]]:
    """Where each photo's mask and overlay go. Photos of one stem get a number, and no photo is replaced."""
    photos = list(dict.fromkeys(photos))
    stems, taken, paths = Counter(_key(Path(photo).stem) for photo in photos), set(), {}
    for photo in photos:
        stem = name = Path(photo).stem
        number = 1
        while _key(name) in taken or (number > 1 and _key(name) in stems):
            number += 1
            name = f"{stem}-{number}"
        taken.add(_key(name))
        paths[photo] = [folder / f"{name}.png", *([folder / "overlays" / f"{name}.jpg"] if overlays else [])]
    inputs = {_key(os.path.realpath(photo)) for photo in photos}
    if lost := [path for each in paths.values() for path in each if _key(os.path.realpath(path)) in inputs]:
        raise ValueError(f"the masks would replace {listing(lost, 3)}, which is among the photos: choose another --out")
    if renamed := [f"{photo} -> {each[0].name}" for photo, each in paths.items() if each[0].stem != Path(photo).stem]:
        log.warning("some photos share a stem, so their masks are numbered: %s", listing(renamed))
    return paths


def write_image(path: Path, image: Image.Image) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic(path) as partial:
        image.save(partial)


def _key(name: str) -> str:
    """Some file systems ignore letter case."""
    return nfc(name).casefold()
