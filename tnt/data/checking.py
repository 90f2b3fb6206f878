"""Decoding every file before it is relied on."""

import hashlib

from tnt._progress import progress
from tnt._text import log
from tnt.data.images import Unreadable, read_image, regular
from tnt.data.loader import loading

_CHUNK = 64


def check_files(paths: list[str], skip_unreadable: bool, workers: int) -> tuple[dict[str, bytes], list[str]]:
    """A digest of each readable file, and the paths of the others."""
    chunks = [paths[at : at + _CHUNK] for at in range(0, len(paths), _CHUNK)]
    digests, faults = {}, {}
    with loading([_inspect], workers) as loader, progress("checking", len(paths), "file") as advance:
        for results in loader.map(_inspect, chunks):
            for path, result in results:
                if isinstance(result, str):
                    faults[path] = result
                else:
                    digests[path] = result
            advance(len(results))
    if faults and not skip_unreadable:
        raise ValueError(
            f"{'; '.join(list(faults.values())[:50])}. Mend or remove the unreadable files ({len(faults)} in "
            "all), or pass --skip-unreadable (skip_unreadable=True), which lists and skips them"
        )
    for fault in faults.values():
        log.warning("skipped: %s", fault)
    return digests, list(faults)


def _inspect(paths: list[str]) -> list[tuple[str, bytes | str]]:
    """Each path with its digest, or with why it cannot be read."""
    results: list[tuple[str, bytes | str]] = []
    for path in paths:
        try:
            read_image(regular(path), least_side=1)
            with open(path, "rb") as file:
                results.append((path, hashlib.file_digest(file, "sha256").digest()[:16]))
        except (Unreadable, OSError) as error:
            results.append((path, str(error)))
    return results
