"""`tnt eval` and `tnt predict`."""

import os
from pathlib import Path

from tnt._files import to_json
from tnt._text import listing, log
from tnt.cli.common import complain, optimized, say
from tnt.tasks import task_of
from tnt.training.settings import Precision


def evaluate(
    model: str,
    data: Path,
    /,
    json: bool = False,
    top_k: int = 5,
    batch_size: int = 64,
    skip_unreadable: bool = False,
    device: str | None = None,
    precision: Precision = "float32",
    no_kernel: bool = False,
) -> None:
    """Score a model on labelled images.

    Args:
        model: A preset, file, folder or hub id.
        data: One split's folder, with one folder per class.
        json: Print one JSON object.
        top_k: The k of top-k accuracy.
        batch_size: Images read at a time.
        skip_unreadable: List unreadable images and go on without them.
        device: cpu, cuda or mps. Unset: the best there is.
        precision: The precision of the matrix products.
        no_kernel: Use plain PyTorch operators only.
    """
    import tnt
    from tnt.training.world import default_workers, pick_device

    workers = default_workers(pick_device(device))
    with optimized(model, device, precision, no_kernel) as fast:
        scores = tnt.evaluate(
            fast, data, top_k=top_k, batch_size=batch_size, skip_unreadable=skip_unreadable, workers=workers
        )
    if json:
        print(to_json(scores))
    else:
        say(*task_of(fast.config).describe_scores(scores))


def predict(
    model: str,
    paths: tuple[str, ...],
    /,
    json: bool = False,
    top_k: int = 5,
    batch_size: int = 32,
    device: str | None = None,
    precision: Precision = "float32",
    no_kernel: bool = False,
) -> int:
    """Name the likeliest classes of images.

    Args:
        model: A preset, file, folder or hub id.
        paths: Image files, and folders to search at any depth.
        json: Print a line of JSON per image.
        top_k: Classes per image.
        batch_size: Images read at a time.
        device: cpu, cuda or mps. Unset: the best there is.
        precision: The precision of the matrix products.
        no_kernel: Use plain PyTorch operators only.
    """
    from tnt.data.folders import find_images
    from tnt.deploy.prediction import predict_files

    if not paths:
        raise ValueError("give at least one image or folder")
    files: list[str] = []
    others: list[str] = []
    faults = 0
    for path in paths:
        found = list(find_images(path, others)) if os.path.isdir(path) else [path]
        files += found
        if not found:
            faults += 1
            complain(f"{path} holds no images")
    if others:
        log.warning("left out non-images: %s", listing(others))

    with optimized(model, device, precision, no_kernel) as fast:
        task = task_of(fast.config)
        for path, result in predict_files(fast, files, top_k, batch_size):
            if isinstance(result, ValueError):
                faults += 1
                complain(result)
            elif json:
                print(to_json({"path": path, **task.prediction_json(result)}))
            else:
                say(f"{path}: {task.describe_prediction(result)}")
    return 1 if faults else 0
