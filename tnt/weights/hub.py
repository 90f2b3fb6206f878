"""Finding a model on disk or on the Hugging Face hub."""

import re
from contextlib import suppress
from pathlib import Path

from tnt._files import StrPath, read_json
from tnt.weights.files import WEIGHT_SUFFIXES
from tnt.weights.native import CONFIG, WEIGHTS

PREPROCESSOR = "preprocessor_config.json"


def locate(source: StrPath, also: str | None = None) -> Path:
    """The file or folder that `source` names, downloaded first if it is a hub id."""
    path = Path(source).expanduser()
    if path.exists():
        return path
    is_id = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source, re.ASCII)
    # "runs/flowres" is a typing error if runs/ exists, and a local name should not go to the hub.
    if not is_id or path.parent.is_dir() or path.suffix in WEIGHT_SUFFIXES:
        raise FileNotFoundError(f"{source}: no such file or folder")
    return download(str(source), also=also)


def download(repository: str, cache_dir: StrPath | None = None, also: str | None = None) -> Path:
    """The cached folder that holds the repository's config and weights, and `also` if it has that file."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import RemoteEntryNotFoundError

    cache = None if cache_dir is None else Path(cache_dir)
    try:
        folder = Path(hf_hub_download(repository, CONFIG, cache_dir=cache)).parent
        # The folder is named after the commit, so both files come from the same one.
        hf_hub_download(repository, WEIGHTS, revision=folder.name, cache_dir=cache)
        if also and "model_type" in read_json(folder / CONFIG):  # only transformers has further files
            with suppress(RemoteEntryNotFoundError):
                hf_hub_download(repository, also, revision=folder.name, cache_dir=cache)
    except Exception as error:  # the hub client lets its HTTP library's errors through
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise OSError(
            f"could not download {repository} from the Hugging Face hub, and it is no local path ({cause}). "
            f"Check the name and the network, or fetch {WEIGHTS} from https://huggingface.co/{repository} "
            f"elsewhere, with its JSON files, and use tnt.{'from_vit' if also else 'load'}('path/to/folder')"
        ) from error
    return folder
