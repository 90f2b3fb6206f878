"""Finding or making the training and validation splits, and checking every file in them."""

import hashlib
import logging
import os
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader
from tqdm import tqdm

from tnt._text import listing
from tnt.data.folders import Sample, find_images, loose_images, scan, subfolders
from tnt.data.images import read_image

_NAMES = {"train": "train(ing)?", "val": "val(id|idation)?", "test": "test(ing)?"}
_SUFFIX = "([ _-]?(set|data|images))?"
_log = logging.getLogger("tnt")


@dataclass
class Splits:
    classes: list[str]
    train: Any  # both are sequences of (image, label)
    val: Any
    record: dict[str, Any]  # what split.json holds; equal for equal data, wherever it is stored


def split_folder(root: Path, val_root: Path | None, seed: int, skip_unreadable: bool, workers: int) -> Splits:
    """The splits under `root`, with no unreadable file in either and no training image in validation."""
    train_root, found_val, leave_out = _layout(root)
    val_root = val_root or found_val
    classes, train = scan(train_root, leave_out=[*leave_out, *([val_root] if val_root else [])])
    if len(classes) < 2:
        raise ValueError(f"{train_root} has only one class, {classes[0]!r}: give the folder that holds them all")
    val = [] if val_root is None else scan(val_root, classes)[1]
    return split_samples(root, classes, train, val, seed, skip_unreadable, workers)


def split_samples(
    root: Path,
    classes: list[str],
    train: list[Sample],
    val: list[Sample],
    seed: int,
    skip_unreadable: bool,
    workers: int,
) -> Splits:
    """Checks the files, and holds some out for validation if `val` is empty."""
    given, present = bool(val), {label for _, label in train}
    digests, unreadable = check_files([path for path, _ in train + val], skip_unreadable, workers)
    train, val = ([sample for sample in split if sample[0] in digests] for split in (train, val))
    if lost := present - {label for _, label in train}:
        raise ValueError(f"no readable training image is left for {listing(classes[i] for i in sorted(lost))}")
    if not given:
        held = hold_out([label for _, label in train], [digests[path] for path, _ in train], seed)
        train, val = [s for i, s in enumerate(train) if i not in held], [train[i] for i in sorted(held)]
    else:
        val = _without_copies(val, train, digests)

    fingerprint = hashlib.sha256()
    for path, label in train + val:
        fingerprint.update(digests[path] + label.to_bytes(4))
    record = {
        "classes": classes,
        "train_count": len(train),
        "val_count": len(val),
        "fingerprint": fingerprint.hexdigest(),
        "held_out": None if given else [os.path.relpath(path, root) for path, _ in val],
        "skipped": [os.path.relpath(path, root) for path in unreadable],
    }
    return Splits(classes, train, val, record)


def hold_out(labels: Sequence[int], contents: Sequence[Any], seed: int) -> set[int]:
    """Indices for validation: the same share of each class, with equal contents kept on one side."""
    share = 0.2 if len(labels) < 1000 else min(0.1, 10_000 / len(labels))
    first_label = dict(zip(reversed(contents), reversed(labels), strict=True))
    by_class: dict[int, list[Any]] = {}
    for content, label in first_label.items():
        by_class.setdefault(label, []).append(content)
    generator, chosen = random.Random(seed), set()
    for _, group in sorted(by_class.items()):
        count = min(max(1, round(share * len(group))), len(group) - 1)
        chosen.update(generator.sample(sorted(group), count))
    if not chosen:
        raise ValueError("no class has two different images, so none can be held out: add images, or a val/")
    return {index for index, content in enumerate(contents) if content in chosen}


def check_files(paths: list[str], skip_unreadable: bool, workers: int) -> tuple[dict[str, bytes], list[str]]:
    """Decodes every file. Returns a digest of each readable one, and the paths of the others."""
    files: Any = paths
    loader = DataLoader(files, batch_size=64, num_workers=workers, collate_fn=_inspect)
    digests, faults = {}, {}
    with tqdm(desc="checking", total=len(paths), unit="file", leave=False, disable=None) as bar:
        for results in loader:
            for path, digest, fault in results:
                if fault:
                    faults[path] = fault
                else:
                    digests[path] = digest
            bar.update(len(results))
    if faults and not skip_unreadable:
        raise ValueError(
            f"{'; '.join(list(faults.values())[:50])}. Mend or remove the unreadable files ({len(faults)} in "
            "all), or pass --skip-unreadable (skip_unreadable=True), which lists and skips them"
        )
    for fault in faults.values():
        _log.warning("skipped: %s", fault)
    return digests, list(faults)


def _inspect(paths: list[str]) -> list[tuple[str, bytes, str]]:
    results = []
    for path in paths:
        try:
            read_image(path, least_side=1)
        except ValueError as error:
            results.append((path, b"", str(error)))
        else:
            with open(path, "rb") as file:
                results.append((path, hashlib.file_digest(file, "sha256").digest()[:16], ""))
    return results


def _without_copies(val: list[Sample], train: list[Sample], digests: dict[str, bytes]) -> list[Sample]:
    trained_on = {digests[path] for path, _ in train}
    kept = [sample for sample in val if digests[sample[0]] not in trained_on]
    if not kept:
        raise ValueError("every validation image is unreadable or a copy of a training image: give others")
    if copies := [path for path, _ in val if digests[path] in trained_on]:
        _log.warning("left out of validation, as copies of training images: %s", listing(copies))
    return kept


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
            _log.warning("%s is never trained or validated on; rename it if it is a class", listing(named["test"]))
        return root, val, named["test"]
    if others and not (val or named["test"]):
        raise ValueError(
            f"{train} could be the training split, or a class beside {listing(f.name for f in others)}: "
            "give that folder itself as the data, or rename it"
        )
    if unused := others + [f for f in named["val"] if f != val] + [*map(Path, loose_images(root))]:
        _log.warning("left out, as in no split with class folders: %s", listing(unused))
    return train, val, []
