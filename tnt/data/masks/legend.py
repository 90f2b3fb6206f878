"""The file that names a segmentation's classes, and perhaps gives their colours."""

import re
from pathlib import Path
from typing import NamedTuple

from tnt.data.folders import nfc
from tnt.data.tables import read_text

_FILES = r"(_?classes|class_names|class_dict|labelmap|(label_|class_)?colou?rs|labels)\.(txt|csv|tsv)"
_HEADS = r"(class(es)?|label|category)?[ _]?(names?)?"
_NUMBERS = r"\d+(?:[\s,;]+\d+)*"


class Legend(NamedTuple):
    names: list[str]
    colours: list[int] | None = None  # 0xRRGGBB
    values: list[int] | None = None  # what the masks hold for each class, if not its position


def find_legend(origin: Path) -> Path | None:
    """In the data's folder or the two above it. A file with an unspecific name must not be a table of the images."""
    start = origin.absolute() if origin.is_dir() else origin.absolute().parent
    for folder in (start, *start.parents[:2]):
        files = [path for path in sorted(folder.iterdir()) if re.fullmatch(_FILES, path.name.lower())]
        for path in (path for path in files if path.is_file()):
            if not re.search(r"\.(jpe?g|png|tiff?|bmp)\b", read_text(path), re.IGNORECASE):
                return path
        if not re.match(r"train|val|test|images?|masks?|labels?|annotations?", folder.name.lower()):
            break
    return None


def read_legend(path: Path) -> Legend:
    """A line has a name, perhaps after its value, and perhaps a colour before or after it: 255 0 0, or #ff0000."""
    lines = [line.strip(" \t,;") for line in re.sub(r'["()]', " ", read_text(path)).splitlines()]
    lines = [line for line in lines if line and not re.match(r"#(\s|[^0-9a-fA-F])", line)]
    rows = [_parts(line) for line in lines]
    if len(rows) > 1 and not rows[0][1] and (rows[1][1] or re.fullmatch(_HEADS, rows[0][0].lower())):
        lines, rows = lines[1:], rows[1:]  # a header
    counts = {len(numbers) for _, numbers in rows}
    if counts not in ({1}, {3}, {4}) or not all(name for name, _ in rows):
        names, numbers = [line.strip() for line in read_text(path).splitlines() if line.strip(' \t,;"')], None
        names = [name.strip(' \t,;"') for name in names[len(names) - len(lines) :]]
    else:
        names, numbers = [name for name, _ in rows], [each for _, each in rows]
    names = [nfc(name) for name in names if name != "__ignore__"]
    if not names or len(set(names)) < len(names):
        raise ValueError(f"{path} must name each class once, on a line of its own")
    if numbers is None:
        return Legend(names)
    colours = [r << 16 | g << 8 | b for *_, r, g, b in numbers] if counts != {1} else None
    return Legend(names, colours, [each[0] for each in numbers] if counts != {3} else None)


def _parts(line: str) -> tuple[str, list[int]]:
    """A single number counts only before the name: after it, it is part of one such as "grade 2"."""
    line = re.sub(r"#([0-9a-fA-F]{6})\b", lambda found: " ".join(map(str, bytes.fromhex(found[1]))), line).rstrip(":")
    before = re.match(rf"({_NUMBERS})[\s,;:]+", line)
    line = line[before.end() :] if before else line
    after = re.search(r"[\s,;:]+(\d+[\s,;]+\d+[\s,;]+\d+)$", line) or re.search(r"\s*[,;:\t]\s*(\d+)$", line)
    numbers = " ".join(each[1] for each in (before, after) if each)
    return (line[: after.start()] if after else line).strip(), list(map(int, re.findall(r"\d+", numbers)))
