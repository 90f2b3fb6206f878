"""What the values in a data set's masks mean. docs/segmentation.md has the rules."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tnt._text import listing
from tnt.data.masks.legend import Legend
from tnt.data.masks.stored import GREY, Facts, Stored, unpacked

UNLABELLED = 255  # in a mask that has been read, so there are at most 255 classes
UNKNOWN = -1
TWO = ["background", "foreground"]


@dataclass
class Coding:
    names: list[str]
    classes: dict[int, int] = field(default_factory=dict)  # by stored value
    colours: dict[int, int] = field(default_factory=dict)  # by packed colour
    white: int = 0  # for black-and-white masks: the level of the foreground
    unlabelled: Sequence[int] = ()  # the stored values that occur and are left out

    def of(self, facts: Facts) -> np.ndarray:
        """The class of each of the mask's values."""
        mask = facts.mask
        if self.white:
            levels = _levels(mask)
            top = levels.max()
            is_one = top == 1 and not mask.is_lossy
            return (levels >= (1 if is_one else (65535 if top > self.white else self.white) / 2)).astype(int)
        if self.colours and mask.kind != "palette":
            known, found = np.array(list(self.colours)), mask.values * (GREY if mask.kind == "grey" else 1)
            distances = np.abs(unpacked(found)[:, None] - unpacked(known)).max(axis=2)
            is_near = (distances.min(axis=1) <= (48 if mask.is_lossy else 0)) | (2 * facts.solid < facts.pixels)
            return np.where(is_near, np.array(list(self.colours.values()))[distances.argmin(axis=1)], UNKNOWN)
        return np.array([self.classes.get(value, UNKNOWN) for value in mask.values.tolist()])

    def describe(self) -> str:
        kind = "black and white" if self.white else "colours" if self.colours else "class indices"
        if not self.unlabelled:
            return f"the masks are read as {kind}"
        return (
            f"the masks are read as {kind}, and {listing(self.unlabelled)} as unlabelled. "
            "--unlabelled takes another value, a class's name, or none"
        )


def choose(masks: Sequence[Facts], legend: Legend | None, unlabelled: str) -> Coding:
    """`unlabelled` is "auto", "none", a value or a class's name."""
    kinds, names = {each.mask.kind for each in masks}, legend and legend.names
    seen = Counter[int]()
    for each in masks:
        seen.update(dict(zip(each.mask.values.tolist(), each.pixels.tolist(), strict=True)))
    if legend and legend.colours and ("colour" in kinds or {value * GREY for value in seen} <= set(legend.colours)):
        coding = _indices(set(seen) if kinds == {"palette"} else set(), legend, unlabelled)
        coding.colours = dict(zip(legend.colours, range(len(legend.colours)), strict=True))
    elif len(names or TWO) <= 2 and not unlabelled.isdecimal() and (white := _white(masks, names is not None)):
        coding = Coding([*TWO[: 2 - len(names or ())], *(names or ())], white=white)
    elif "colour" in kinds:
        raise ValueError(
            "the masks are in several colours, so they need a colour table: "
            "put a classes.txt beside them, with a line such as 'road 128 64 128' for each class"
        )
    elif any(each.mask.is_lossy for each in masks):
        raise ValueError("the masks hold class indices as JPEG, which has blurred them: export them again as PNG")
    else:
        coding = _indices(set(seen), legend, unlabelled)
    if len(coding.names) > UNLABELLED:
        raise ValueError(f"the masks have {len(coding.names)} classes, and at most {UNLABELLED} work")
    if unlabelled not in ("auto", "none") and not unlabelled.isdecimal():
        if unlabelled not in coding.names or coding.white:
            raise ValueError(
                f"--unlabelled {unlabelled} is no value, nor a class to leave out: {listing(coding.names)}"
            )
        return renamed(coding, [name for name in coding.names if name != unlabelled])
    return coding


def renamed(coding: Coding, names: Sequence[str]) -> Coding:
    """The same coding for outputs of these names. A class that they lack is left out."""
    new = {at: names.index(name) for at, name in enumerate(coding.names) if name in names}
    classes, colours = (
        {k: new.get(v, UNLABELLED) for k, v in each.items()} for each in (coding.classes, coding.colours)
    )
    return Coding(list(names), classes, colours, coding.white, coding.unlabelled)


def _indices(seen: set[int], legend: Legend | None, unlabelled: str) -> Coding:
    left_out = {int(unlabelled)} if unlabelled.isdecimal() else set() if unlabelled == "none" else {255, 65535}
    left_out |= {value for value in seen if value < 0}
    if legend:
        values = legend.values or list(range(len(legend.names)))
        if unlabelled != "none" and not unlabelled.isdecimal():
            left_out = (left_out | {len(values)}) - set(values)
        named = dict(zip(values, legend.names, strict=True))
    else:
        top = max(seen - left_out, default=0)
        are_levels = top > 2 * len(seen) + 30  # such as 0, 128 and 255
        left_out = left_out - {255, 65535} if are_levels and unlabelled == "auto" else left_out
        named = {
            value: str(value) for value in (sorted(seen) if are_levels or 255 in seen - left_out else range(top + 1))
        }
    kept = [value for value in named if value not in left_out]
    classes = dict.fromkeys(left_out, UNLABELLED) | {value: index for index, value in enumerate(kept)}
    return Coding([named[value] for value in kept], classes, unlabelled=sorted(left_out & seen))


def _white(masks: Sequence[Facts], is_named: bool) -> int:
    """The foreground's level if the masks are black and white, or black and one colour. Otherwise 0."""
    solid_colours: set[int] = set()
    pixels, solid = Counter[int](), Counter[int]()
    for each in masks:
        mask, levels = each.mask, _levels(each.mask).tolist()
        if mask.palette is not None and ((mask.palette[mask.values] % GREY).any() or len(set(levels)) < len(levels)):
            return 0  # a palette of colours holds indices
        if {1, 255} <= set(levels) <= {0, 1, 255} and not mask.is_lossy:
            return 0  # two indices, and unlabelled pixels
        if mask.kind == "colour":
            solid_colours.update(mask.values[2 * each.solid > each.pixels].tolist())
        for level, count, inside in zip(levels, each.pixels.tolist(), each.solid.tolist(), strict=True):
            pixels[level] += count
            solid[level] += inside
    if len(solid_colours - {0}) > 1:
        return 0
    top, others = max(pixels), set(pixels) - {0, 1, 255, 65535}
    if min(pixels) < 0 or (not others and top > 1) or top <= 1:
        return 0 if min(pixels) < 0 else 255
    if len(others) == 1 and set(pixels) <= {0, top}:
        return top if top > (2 if is_named else 30) and all(each.mask.palette is None for each in masks) else 0
    between = [level for level in others if level < top]
    is_soft = 2 * sum(solid[level] for level in between) < sum(pixels[level] for level in between)
    is_lossy = any(each.mask.is_lossy for each in masks)
    if top >= 128 and (is_lossy or (is_soft and max(between, default=0) > 30)):
        return top if solid_colours - {0} or top <= 255 else 255
    return 0


def _levels(mask: Stored) -> np.ndarray:
    if mask.kind == "grey":
        return mask.values
    return unpacked(mask.values if mask.palette is None else mask.palette[mask.values]).max(axis=-1)
