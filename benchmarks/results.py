"""Races our models against tuned peers, for the accuracy figures of docs/results.md.

python benchmarks/results.py DATA tiles solar --variants ours dinov2 resnet

DATA holds the data sets as that page describes them. The test side plays no part in a run or in a search. Each finished
run is added to OUT/results.jsonl and is never run again, so the same command continues a stopped race.
That file does not know the tables of peers.py and cases.py: after you change them, give a new OUT.
"""

import platform
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import ours
import peers
import torch
import tyro
from cases import CASES, USUAL_FOLD, divided
from journal import Journal


@dataclass
class Heat:
    """The runs on one fold of one data set."""

    name: str
    fold: int
    minutes: float
    data: Path
    out: Path
    journal: Journal

    def our_score(self, variant: str, checkout: Path, seed: int, side: str) -> float:
        case, version = CASES[self.name], ours.version_of(checkout)

        def measure() -> dict:
            flags = {**case.flags, **ours.VARIANTS[variant], "minutes": self.minutes, "seed": seed}
            scores, seconds = ours.run(checkout, *self._sides(side), self.out / f"{self.name}-{variant}-{seed}", flags)
            return {"score": round(case.score_in(scores), 4), "seconds": round(seconds, 1)}

        return self.journal.score(self._run(variant, side, minutes=self.minutes, seed=seed, version=version), measure)

    def peer_score(self, trial: peers.Trial, side: str) -> float:
        def measure() -> dict:
            scores, facts = peers.run(trial, self.name, *self._sides(side))
            return {"score": round(CASES[self.name].score_in(scores), 4), **facts}

        fields = {key: value for key, value in trial._asdict().items() if key != "peer"}
        return self.journal.score(self._run(trial.peer, side, **fields), measure)

    def searched(self, name: str, share: float) -> peers.Trial:
        """The best rate at the peer's first size, and then the best size at that rate."""
        peer = peers.peers_for(self.name)[name]
        best = peers.Trial(name, peer.rates[0], peer.sizes[0], round(self.minutes * share, 6), 0, share)
        for field, values in (("rate", peer.rates), ("size", peer.sizes)):
            trials = [best._replace(**{field: value}) for value in values]
            best = max(trials, key=lambda trial: self.peer_score(trial, "search"))
        return best._replace(minutes=self.minutes, scored_share=1)

    def _sides(self, side: str) -> tuple[Path, Path]:
        return divided(self.name, self.data, self.out, self.fold, tuning=side != "test")

    def _run(self, variant: str, side: str, **fields: object) -> dict:
        return {"data": self.name, "fold": self.fold, "side": side, "variant": variant, **fields, "machine": machine()}


def machine() -> str:
    cpu = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}{' bf16' * peers.BFLOAT16}"
    return f"{cpu}, threads: {torch.get_num_threads()}"


def main(
    data: Path,
    names: tuple[str, ...],
    /,
    variants: tuple[str, ...] = ("ours",),
    seeds: tuple[int, ...] = (0, 1, 2),
    minutes: float | None = None,
    checkout: Path = ours.HERE,
    search_share: float = 1,
    one_fold: bool = False,
    tuning: bool = False,
    out: Path = Path("runs/results"),
) -> None:
    """Prints each new run, and then a table of all the runs in the results file.

    Args:
        variants: Ours are in ours.py, and the peers in peers.py. A peer is left out where it cannot do the task.
        minutes: For each run. The default is the data set's, in cases.py.
        checkout: The folder of the tnt that trains our variants, with its kernels built.
        search_share: The share of the minutes, and of the images to score, that each of a peer's five trials gets.
        one_fold: Score the tiles on one fold, and not on all three.
        tuning: Train and score on parts of the training side. Use this to choose defaults.
    """
    for asked, known in ((names, CASES), (variants, ours.VARIANTS | peers.CLASSIFIERS | peers.SEGMENTERS)):
        if unknown := set(asked) - set(known):
            raise SystemExit(f"{', '.join(sorted(unknown))}: choose from {', '.join(known)}")
    if not 0 < search_share <= 1 or (minutes is not None and minutes <= 0):
        raise SystemExit("--minutes must be above 0, and --search-share above 0 and at most 1")
    out.mkdir(parents=True, exist_ok=True)
    journal, side = Journal(out / "results.jsonl"), "tuning" if tuning else "test"
    for seed, name, variant in product(seeds, names, variants):
        case = CASES[name]
        for fold in (USUAL_FOLD,) if one_fold else case.folds:
            heat = Heat(name, fold, minutes or case.minutes, data.absolute(), out, journal)
            if variant in ours.VARIANTS:
                heat.our_score(variant, checkout.absolute(), seed, side)
            elif variant in peers.peers_for(name):
                heat.peer_score(heat.searched(variant, search_share)._replace(seed=seed), side)
    print(journal.table(side))


if __name__ == "__main__":
    tyro.cli(main)
