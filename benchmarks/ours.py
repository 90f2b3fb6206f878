"""Trains and scores one of our models in a new process, with this checkout of tnt or with another."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).absolute().parents[1]
NO_WORDS = {"inner_layers": (), "word_stem": False, "dense_dim": 0}  # the ViT, with a linear head on each patch
VARIANTS: dict[str, dict] = {  # further flags for tnt.train
    "ours": {},
    "inner": {"overrides": {"inner_layers": (6, 9)}},
    "no-inner": {"overrides": {"inner_layers": ()}},
    "linear": {"overrides": NO_WORDS},
    # Asking for a scale turns the defaults for short runs off, so they are given here.
    "linear-unreduced": {"overrides": {**NO_WORDS, "word_scale": 1}, "batch_size": 4, "frozen_layers": 9, "lr": 1e-4},
    "tnt_mini": {"model": "tnt_mini", "from_vit": None},
    "ptnt_mini": {"model": "ptnt_mini", "from_vit": None},
}


def version_of(checkout: Path) -> str:
    """Its commit, or the folder's name if git does not know it."""
    if not (checkout / "tnt/__init__.py").exists():
        raise SystemExit(f"{checkout} is not a checkout of tnt")
    if not (checkout / ".git").exists():
        return checkout.name
    return subprocess.check_output(["git", "describe", "--always", "--dirty"], cwd=checkout, text=True).strip()


def run(checkout: Path, train: Path, test: Path, out: Path, flags: dict) -> tuple[dict, float]:
    """The scores, and the seconds of the whole call to `tnt.train`."""
    command = [sys.executable, __file__, str(train), str(test), str(out), json.dumps(flags)]
    environment = {**os.environ, "PYTHONPATH": str(checkout)}
    printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    scores, seconds, package = json.loads(printed.splitlines()[-1])
    if Path(package).resolve().parents[1] != checkout.resolve():
        raise SystemExit(f"Python imported {package}, which is not from {checkout}")
    return scores, seconds


def _train_and_score(train_data: str, test_data: str, out: str, flags: str) -> None:
    """Uses public names only, which every release has."""
    import tnt
    from tnt import evaluate, optimize, train

    began = time.monotonic()
    model = train(train_data, out, overwrite=True, **json.loads(flags))
    seconds = time.monotonic() - began
    print(json.dumps([evaluate(optimize(model), test_data), seconds, tnt.__file__]))


if __name__ == "__main__":
    _train_and_score(*sys.argv[1:])
