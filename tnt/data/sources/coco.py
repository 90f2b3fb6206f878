"""A COCO annotation file, or a folder with one for each split."""

import os
import re
from pathlib import Path
from typing import Self

from tnt._files import read_json
from tnt._text import listing
from tnt.data.folders import nfc, subfolders
from tnt.data.labels import Request
from tnt.data.masks.polygons import Drawing
from tnt.data.sources.folder import role_of
from tnt.data.sources.mask_folder import MaskFolder, Pair


class Coco(MaskFolder):
    @staticmethod
    def accepts(data: object) -> bool:
        return isinstance(data, str | os.PathLike) and bool(_files(Path(data).expanduser()))

    @classmethod
    def open(cls, data: str | Path, request: Request) -> Self:
        path, *others = _files(Path(data).expanduser())
        if others:
            raise ValueError(f"{data} holds several COCO files: {listing([path, *others])}. Give one of them")
        try:
            pairs, names = _read(path)
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{path} is no valid COCO file: it lacks or misuses {error}") from None
        return cls(path.parent, pairs, names, request)

    @classmethod
    def open_whole(cls, data: str, request: Request, val: object) -> tuple[Self, Self | None]:
        root = Path(data).expanduser()
        files = _files(root)
        by_role = {role: [path for path in files if _role(path, root) == role] for role in ("train", "val")}
        if len(by_role["train"]) != 1 or len(by_role["val"]) > 1:
            return cls.open(data, request), None
        train, held = cls.open(by_role["train"][0], request), by_role["val"] if val is None else None
        return train, cls.open(held[0], request._replace(names=train.names)) if held else None


def _files(path: Path) -> list[Path]:
    """A folder's COCO files lie in it or one level down, and are few."""
    folders = [path, *subfolders(path)] if path.is_dir() else []
    found = [each for folder in folders for each in sorted(folder.glob("[!.]*.json"))[:8]] if folders else [path]
    return [each for each in found if each.suffix.lower() == ".json" and each.is_file() and _is_coco(each)]


def _is_coco(path: Path) -> bool:
    contents = path.read_bytes().replace(b"\0", b"")
    return all(key in contents for key in (b'"annotations"', b'"categories"', b'"images"'))


def _role(path: Path, root: Path) -> str | None:
    words = re.split("[^A-Za-z]+", os.path.relpath(path, root))
    return next(filter(None, map(role_of, reversed(words))), None)


def _read(path: Path) -> tuple[list[Pair], list[str]]:
    document = read_json(path)
    categories = {each["id"]: nfc(str(each["name"]).strip()) for each in document["categories"]}
    names = list(dict.fromkeys(["background", *(categories[key] for key in sorted(categories))]))
    shapes: dict[object, list[tuple[int, object]]] = {each["id"]: [] for each in document["images"]}
    for each in sorted(document["annotations"], key=lambda each: -(each.get("area") or 0)):  # small ones stay visible
        if not each.get("segmentation"):
            raise ValueError(f"{path}: annotation {each.get('id')} has no polygon: export segmentations, not boxes")
        shapes[each["image_id"]].append((names.index(categories[each["category_id"]]), each["segmentation"]))
    near = [path.parent, path.absolute().parent.parent]
    places = [*near, *(inner for folder in near for inner in subfolders(folder) if os.access(inner, os.R_OK))]
    places += [inner for folder in places if folder.name.lower() == "images" for inner in subfolders(folder)]
    places.sort(key=lambda place: place != path.parent and place.name not in path.stem)
    pairs: list[Pair] = []
    for each in document["images"]:
        name = each["file_name"].replace("\\", "/")
        candidates = (place / written for written in (name, os.path.basename(name)) for place in places)
        photo = next((found for found in candidates if found.is_file()), path.parent / name)
        pairs.append((Drawing(f"in {path}", (each["height"], each["width"]), shapes[each["id"]]), str(photo)))
    return pairs, names
