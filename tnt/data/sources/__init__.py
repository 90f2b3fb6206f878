"""Where labelled images come from. A source is one file here, and an entry in `SOURCES`."""

from tnt.data.labels import Targets
from tnt.data.sources.base import Source
from tnt.data.sources.coco import Coco
from tnt.data.sources.dataset import UserDataset
from tnt.data.sources.folder import Folder, TransformedFolder
from tnt.data.sources.hugging_face import HuggingFace
from tnt.data.sources.mask_folder import MaskFolder
from tnt.data.sources.shards import Shards
from tnt.data.sources.table import Table

# The first that accepts the data reads it.
SOURCES: tuple[type[Source], ...] = (HuggingFace, Shards, Table, Folder, TransformedFolder, UserDataset)
MASK_SOURCES: tuple[type[Source], ...] = (Coco, Table, MaskFolder, UserDataset)


def kind_of(data: object, targets: type[Targets]) -> type[Source]:
    for kind in MASK_SOURCES if targets.per_pixel else SOURCES:
        if kind.accepts(data):
            return kind
    raise TypeError(
        f"expected a folder, a table's path, shards, or a Dataset with indices and a length, got {type(data).__name__}"
    )
