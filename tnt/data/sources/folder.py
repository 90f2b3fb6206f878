"""Class folders, given as a path or as a `tnt.ImageFolder`."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from tnt._text import listing, log
from tnt.data.folders import ImageFolder, Sample, broken_links, find_images, loose_images, scan, subfolders
from tnt.data.sources.base import Files, Item, Request
from tnt.weights.catalogue import imagenet_names

_NAMES = {"train": "train(ing)?", "val": "val(id|idation)?", "test": "test(ing)?"}
_SUFFIX = "([ _-]?(set|data|images))?"


class Folder(Files):
    def __init__(self, root: Path, names: Sequence[str], samples: list[Sample]) -> None:
        super().__init__(root, list(names), [path for path, _ in samples], [label for _, label in samples])

    @staticmethod
    def accepts(data: object) -> bool:
        return isinstance(data, str | os.PathLike)

    @classmethod
    def open(cls, data: str, request: Request) -> Self:
        root, names = Path(data).expanduser(), request.names
        found, samples = scan(root, names and _folder_names(root, names))
        return cls(root, names or found, samples)

    @classmethod
    def open_whole(cls, data: str, request: Request, val: object) -> tuple[Self, Self | None]:
        root = Path(data).expanduser()
        train_root, val_root, leave_out = _layout(root)
        given = [Path(val).expanduser().resolve()] if isinstance(val, str | os.PathLike) else []
        if val_root and val is not None and val_root.resolve() not in given:
            log.warning("left out %s, since other validation data was given", val_root)
        leave_out += [folder for folder in subfolders(train_root) if folder == val_root or folder.resolve() in given]
        names, samples = scan(train_root, leave_out=leave_out)
        if len(names) < 2:
            raise ValueError(f"{train_root} has only one class, {names[0]!r}: give the folder that holds them all")
        own_val = cls(root, *scan(val_root, names)) if val_root and val is None else None
        return cls(root, names, samples), own_val


class TransformedFolder(Files):
    """An `ImageFolder`, whose items may pass through the user's code."""

    runs_user_code = True

    def __init__(self, folder: ImageFolder) -> None:
        paths, labels = [path for path, _ in folder.samples], [label for _, label in folder.samples]
        super().__init__(folder.root, list(folder.classes), paths, labels)
        self.folder = folder

    @staticmethod
    def accepts(data: object) -> bool:
        return isinstance(data, ImageFolder)

    @classmethod
    def open(cls, data: ImageFolder, request: Request) -> Self:
        return cls(data)

    def __getitem__(self, index: int) -> Item:
        return self.folder[index]


def _folder_names(root: Path, names: Sequence[str]) -> Sequence[str]:
    """ImageNet's folders are named by WordNet id, and its classes are in the order of those ids."""
    ids = [folder.name for folder in subfolders(root) if re.fullmatch(r"n\d{8}", folder.name)]
    return ids if len(ids) == 1000 and tuple(names) == imagenet_names() else names


def _layout(root: Path) -> tuple[Path, Path | None, list[Path]]:
    """The training folder, the validation folder if there is one, and folders that are no class."""
    folders = subfolders(root)
    named = {
        role: [f for f in folders if re.fullmatch(names + _SUFFIX, f.name.lower())] for role, names in _NAMES.items()
    }
    # A split holds class folders. A folder of photos named "train" or "valid" is a class.
    splits = {role: [f for f in found if subfolders(f)] for role, found in named.items()}
    for role in ("train", "val"):
        if len(splits[role]) > 1:
            raise ValueError(f"{listing(splits[role])} could each be the {role} split: keep one")
    others = [f for f in folders if not any(f in found for found in named.values()) and any(find_images(f, []))]
    train, val = (next(iter(splits[role]), None) for role in ("train", "val"))

    if train is None:
        if named["train"] and not others and (named["val"] or named["test"]):
            return named["train"][0], None, []  # splits without class folders, which `scan` will say
        if named["test"]:
            log.warning("%s is never trained or validated on; rename it if it is a class", listing(named["test"]))
        return root, val, named["test"]
    if others and not (val or named["test"]):
        raise ValueError(
            f"{train} could be the training split, or a class beside {listing(f.name for f in others)}: "
            "give that folder itself as the data, or rename it"
        )
    if unused := others + [f for f in named["val"] if f != val] + [*map(Path, loose_images(root) + broken_links(root))]:
        log.warning("left out, as in no split with class folders: %s", listing(unused))
    return train, val, []
