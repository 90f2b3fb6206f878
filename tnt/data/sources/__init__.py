"""Where labelled images come from. A source is one file here, and an entry in `SOURCES`."""

from tnt.data.sources.base import Request, Source
from tnt.data.sources.dataset import UserDataset
from tnt.data.sources.folder import Folder, TransformedFolder

SOURCES: tuple[type[Source], ...] = (Folder, TransformedFolder, UserDataset)  # the first that accepts the data reads it


def open_source(data: object, request: Request) -> Source:
    return kind_of(data).open(data, request)


def open_whole(data: object, request: Request, val: object) -> tuple[Source, Source | None]:
    return kind_of(data).open_whole(data, request, val)


def kind_of(data: object) -> type[Source]:
    for kind in SOURCES:
        if kind.accepts(data):
            return kind
    raise TypeError(f"expected a folder or a Dataset with indices and a length, got {type(data).__name__}")
