"""Making the training and validation splits, with no unreadable file in either and no image in both."""

import hashlib
import os
import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tnt._text import listing, log
from tnt.data.checking import check_files
from tnt.data.folders import match_classes
from tnt.data.images import Unreadable
from tnt.data.sources import open_source, open_whole
from tnt.data.sources.base import Files, Item, Request, Source

_ENTRY = 20  # bytes for each file in a manifest: its digest, then its target


@dataclass
class Split:
    """Some of a source's items. None stands for a file that was lost during the run."""

    source: Source
    indices: Sequence[int | None]
    relabel: list[int] | None = None

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, position: int) -> Item:
        index = self.indices[position]
        if index is None:
            raise Unreadable("files that were lost or damaged since the run began")
        image, target = self.source[index]
        if self.relabel is None:
            return image, target
        if not 0 <= int(target) < len(self.relabel):
            raise ValueError(f"label {target} does not fit the dataset's {len(self.relabel)} classes")
        return image, self.relabel[int(target)]


@dataclass(frozen=True)
class SplitRecord:
    """split.json. It is equal for equal data, wherever that is stored."""

    classes: list[str]
    train_count: int
    val_count: int
    fingerprint: str | None = None
    held_out: list[str] | list[int] | None = None
    skipped: list[str] = field(default_factory=list)


@dataclass
class Splits:
    train: Split
    val: Split
    record: SplitRecord
    manifest: bytes = b""  # an entry for each file, the training split's first


def one_split(data: object, names: Sequence[str], named: bool, request: Request) -> tuple[Split, list[str]]:
    """All of `data` for a model whose outputs are `names`, and the unreadable files that were skipped."""
    source = open_source(data, request._replace(names=names))
    indices: Sequence[int] = range(len(source))
    skipped: list[str] = []
    if isinstance(source, Files):
        digests, skipped = check_files(source.paths, request.skip_unreadable, request.workers)
        if not (indices := [index for index in indices if source.paths[index] in digests]):
            raise ValueError("none of the images can be read")
    # A model without names takes a Dataset's labels as they are, if it has every class.
    own = source.names or []
    by_name = named or len(own) != len(names) or set(own) == set(names)
    return Split(source, indices, _relabelling(source, names) if by_name else None), skipped


def both_splits(data: object, val: object, default_names: Sequence[str], request: Request) -> Splits:
    """Without `val`, and without a validation split in `data`, a share is held out."""
    source, other = open_whole(data, request, val)
    names = source.names or list(default_names)
    if val is not None:
        other = open_source(val, request._replace(names=names))
    if isinstance(source, Files) and (other is None or isinstance(other, Files)):
        return _split_files(source, other, request)
    if val is data:
        raise ValueError("val is the training set itself: give other images, or leave val out")
    everything = range(len(source))
    if other is not None:
        given = Split(other, range(len(other)), _relabelling(other, names))
        return Splits(Split(source, everything), given, SplitRecord(names, len(source), len(other)))
    held = hold_out(source.strata(), everything, request.seed)
    kept = [index for index in everything if index not in held]
    record = SplitRecord(names, len(kept), len(held), held_out=sorted(held))
    return Splits(Split(source, kept), Split(source, sorted(held)), record)


def with_lost_files(now: Splits, before: SplitRecord, manifest: bytes) -> Splits:
    """The earlier splits, if today's files are some of theirs. Otherwise today's."""
    entries, earlier = _entries(now.manifest), _entries(manifest)
    if not entries or not set(entries) <= set(earlier) or now.record.classes != before.classes:
        return now
    index_of = dict(zip(entries, [*now.train.indices, *now.val.indices], strict=True))
    indices = [index_of.get(entry) for entry in earlier]
    train = Split(now.train.source, indices[: before.train_count])
    return Splits(train, Split(now.val.source, indices[before.train_count :], now.val.relabel), before, manifest)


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


def _split_files(source: Files, other: Files | None, request: Request) -> Splits:
    names, relabel = source.names, other and _relabelling(other, source.names)
    paths = source.paths + (other.paths if other else [])
    digests, unreadable = check_files(paths, request.skip_unreadable, request.workers)
    train = [index for index, path in enumerate(source.paths) if path in digests]
    if lost := set(source.targets) - {source.targets[index] for index in train}:
        raise ValueError(f"no readable training image is left for {listing(names[i] for i in sorted(lost))}")
    _report_conflicts(source, train, digests)
    if other is None:
        strata = source.strata()
        held = hold_out([strata[i] for i in train], [digests[source.paths[i]] for i in train], request.seed)
        train, val = [index for at, index in enumerate(train) if at not in held], [train[at] for at in sorted(held)]
    else:
        val = _without_copies(other, {digests[source.paths[index]] for index in train}, digests)

    def entries(files: Files, indices: list[int], relabel: list[int] | None) -> bytes:
        labels = (relabel[files.targets[index]] if relabel else files.targets[index] for index in indices)
        return b"".join(digests[files.paths[i]] + label.to_bytes(4) for i, label in zip(indices, labels, strict=True))

    manifest = entries(source, train, None) + entries(other or source, val, relabel or None)
    record = SplitRecord(
        classes=names,
        train_count=len(train),
        val_count=len(val),
        fingerprint=hashlib.sha256(manifest).hexdigest(),
        held_out=None if other else [os.path.relpath(source.paths[index], source.root) for index in val],
        skipped=[os.path.relpath(path, source.root) for path in unreadable],
    )
    return Splits(Split(source, train), Split(other or source, val, relabel or None), record, manifest)


def _report_conflicts(source: Files, indices: list[int], digests: dict[str, bytes]) -> None:
    first: dict[bytes, int] = {}
    pairs = [(first.setdefault(digests[source.paths[index]], index), index) for index in indices]
    conflicts = [f"{source.paths[a]} = {source.paths[b]}" for a, b in pairs if source.targets[a] != source.targets[b]]
    if conflicts:
        log.warning("copies of one image have different labels: %s", listing(conflicts))


def _without_copies(val: Files, trained_on: set[bytes], digests: dict[str, bytes]) -> list[int]:
    kept = [index for index, path in enumerate(val.paths) if path in digests and digests[path] not in trained_on]
    if not kept:
        raise ValueError("every validation image is unreadable or a copy of a training image: give others")
    if copies := [path for path in val.paths if digests.get(path) in trained_on]:
        log.warning("left out of validation, as copies of training images: %s", listing(copies))
    return kept


def _relabelling(source: Source, names: Sequence[str]) -> list[int] | None:
    """What makes the source's labels index `names`, if it names its own differently."""
    if source.names is None or source.names == list(names):
        return None
    return match_classes(source.names, names, getattr(source, "root", "the dataset"))


def _entries(manifest: bytes) -> list[bytes]:
    return [manifest[at : at + _ENTRY] for at in range(0, len(manifest), _ENTRY)]
