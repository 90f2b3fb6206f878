"""Measures what int8 costs in accuracy, on a model grown from a pretrained ViT.

python benchmarks/int8.py facebook/dinov2-small cifar10/val --img-size 112 --count 2000

The head is float32 at every precision, so each photo's features are computed once per precision. A linear head is
fitted on the float32 features in five folds, and each photo is scored by the head that did not see it.
"""

import hashlib
import os
import random
from collections.abc import Callable
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import tyro
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold
from torch import Tensor, nn

import tnt
from tnt.accelerate.cpu import products
from tnt.accelerate.cpu.panels import Format
from tnt.deploy.quantized_onnx import quantize

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime

PRECISIONS = ("int8", "int8-no-vnni", "onnx-int8")
BATCH = 10


def sample(folder: Path, count: int) -> list[Path]:
    files = sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
    if not files:
        raise SystemExit(f"{folder} has no photos")
    random.Random(0).shuffle(files)
    return files[:count]


def runner(model: tnt.TNT, precision: str, folder: Path) -> Callable[[Tensor], Tensor]:
    if precision == "int8-no-vnni":
        with mock.patch.object(products, "_integer_format", return_value=Format.INT16):
            return tnt.optimize(model, torch.int8)
    if precision != "onnx-int8":
        return tnt.optimize(model, {"float32": torch.float32, "int8": torch.int8}[precision])
    if not (folder / "model.onnx").exists():
        tnt.export(model, folder / "model.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(quantize(folder / "model.onnx"), options)
    return lambda images: torch.from_numpy(session.run(None, {"images": images.numpy()})[0])


def features(model: tnt.TNT, precision: str, files: list[Path], folder: Path) -> Tensor:
    """Each batch is kept in `folder`, so that a run that was stopped goes on where it was."""
    run, parts = cache(lambda: runner(model, precision, folder)), []
    for start in range(0, len(files), BATCH):
        batch = files[start : start + BATCH]
        kept = folder / f"{precision}-{hashlib.sha256(repr(batch).encode()).hexdigest()[:16]}.pt"
        if not kept.exists():
            torch.save(run()(torch.stack([tnt.preprocess(model, file) for file in batch])), folder / "partial")
            (folder / "partial").replace(kept)
        parts.append(torch.load(kept))
    return torch.cat(parts)


def fitted_guesses(found: dict[str, Tensor], labels: np.ndarray) -> dict[str, np.ndarray]:
    guesses = {precision: labels.copy() for precision in found}
    for seen, unseen in KFold(5).split(labels):
        head = LogisticRegression(C=0.1, max_iter=1000).fit(found["float32"][seen].numpy(), labels[seen])
        for precision, values in found.items():
            guesses[precision][unseen] = head.predict(values[unseen].numpy())
    return guesses


def report(title: str, guesses: dict[str, np.ndarray], labels: np.ndarray | None = None) -> None:
    for precision, guess in guesses.items():
        same = guess == guesses["float32"]
        accuracy = "" if labels is None else f"; accuracy {np.mean(guess == labels):.2%}"
        print(f"{title}, {precision}: float32's top-1 on {same.sum()} of {len(same)} ({same.mean():.1%}){accuracy}")


@torch.no_grad()
def main(
    vit: tyro.conf.Positional[str],
    classes: tyro.conf.Positional[Path],
    unlabelled: tuple[Path, ...] = (),
    count: int = 2000,
    unlabelled_count: int = 100,
    img_size: int = 224,
    precisions: tuple[str, ...] = PRECISIONS,
    out: Path = Path("runs/int8"),
) -> None:
    """`classes` has a folder per class. If the ViT has a head of its own, that is compared on `unlabelled` too.

    Features are kept under `out`: delete it after a change to the library.
    """
    torch.manual_seed(0)
    model = tnt.from_vit(vit, img_size=img_size).eval()
    own_head = model.head
    model.reset_classifier(0)
    folder = out / f"{Path(vit).name}-{img_size}"
    folder.mkdir(parents=True, exist_ok=True)

    photos = {classes: sample(classes, count)} | {each: sample(each, unlabelled_count) for each in unlabelled}
    every = [file for files in photos.values() for file in files]
    found = {precision: features(model, precision, every, folder) for precision in ("float32", *precisions)}
    for precision in precisions:
        errors = (found[precision] - found["float32"]).norm(dim=1) / found["float32"].norm(dim=1)
        print(f"{precision}: features differ from float32's by {errors.mean():.1%} (at most {errors.max():.1%})")

    labels = np.array([file.parent.name for file in photos[classes]])
    report(f"fitted head on {classes}", fitted_guesses(found, labels), labels)
    if isinstance(own_head, nn.Linear):
        guesses = {precision: own_head(values).argmax(1).numpy() for precision, values in found.items()}
        for source, files in photos.items():
            chosen = [every.index(file) for file in files]
            report(f"own head on {source}", {precision: guess[chosen] for precision, guess in guesses.items()})


if __name__ == "__main__":
    tyro.cli(main)
