"""Races tnt against timm's TNT and DeiT-S. Writes a table, a plot and every timing.

pip install ".[bench]" && python benchmarks/race.py
"""

import copy
import json
import random
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import entrants
import numpy as np
import torch
import tyro
from matplotlib.figure import Figure

import tnt
from tnt.analysis.cost import multiply_adds


@dataclass(frozen=True)
class Case:
    preset: str = "tnt_s"
    batch: int = 8
    size: int = 224
    dtype: torch.dtype = torch.float32
    training: bool = False
    only_on: str = ""  # a kind of device


CASES = {
    "s-b8": Case(),
    "s-b1": Case(batch=1),
    "s-b8-bf16": Case(dtype=torch.bfloat16),
    "s-b1-bf16": Case(batch=1, dtype=torch.bfloat16),
    "s-b8-int8": Case(dtype=torch.int8, only_on="cpu"),
    "s-b1-int8": Case(batch=1, dtype=torch.int8, only_on="cpu"),
    "s-b256-bf16": Case(batch=256, dtype=torch.bfloat16, only_on="cuda"),
    "s-b1-704px": Case(batch=1, size=704),
    "b-b8": Case("tnt_b"),
    "s-b8-train": Case(training=True),
    "s-b1-train": Case(batch=1, training=True),
    "s-b8-train-bf16": Case(dtype=torch.bfloat16, training=True),
    "s-b256-train-bf16": Case(batch=256, dtype=torch.bfloat16, training=True, only_on="cuda"),
    "nano-b64-train": Case("tnt_nano", batch=64, size=32, training=True),
    "nano-b256-train": Case("tnt_nano", batch=256, size=32, training=True),
}


def line_up(
    case: Case, folder: Path, device: str, compiled: bool, runtimes: bool
) -> tuple[dict[str, entrants.Run], dict]:
    """The entrants of one case, once their logits agree with timm's in float32."""
    theirs, ours = entrants.twins(case.preset, case.size, folder, device)
    images = torch.randn(case.batch, 3, case.size, case.size, device=device)
    expected = entrants.eager(theirs, images, torch.float32)()
    models = {"tnt": ours, "timm eager": theirs}
    if case.preset == "tnt_s" and case.dtype != torch.int8:
        models["DeiT-S eager"] = entrants.deit(case.size, device)
        if device == "cpu" and case.dtype == torch.float32:
            models["DeiT-S, our linears"] = entrants.deit(case.size, device, onednn=True)
    facts = {"gflop": 2 * multiply_adds(ours.config).total * case.batch * (3 if case.training else 1) / 1e9}

    if case.training:
        runs = {name: entrants.training_step(model, images, case.dtype) for name, model in models.items()}
        if case.dtype == torch.float32:
            sizes = {name: entrants.saved_bytes(model, images) for name, model in models.items()}
            facts["saved_mib_per_image"] = {name: size / case.batch / 2**20 for name, size in sizes.items()}
    elif case.dtype == torch.int8:
        copies = {"tnt.optimize": tnt.optimize(ours, torch.int8), "tnt.optimize, float32": tnt.optimize(ours)}
        runs = {name: entrants.eager(model, images, torch.float32) for name, model in copies.items()}
    else:
        cast = {name: copy.deepcopy(model).to(case.dtype) for name, model in models.items()}
        cast["tnt.optimize"] = tnt.optimize(ours, case.dtype)
        if compiled:
            torch.compiler.reset()
            cast["timm compiled"] = torch.compile(cast["timm eager"], dynamic=False, options={"freezing": True})
        runs = {name: entrants.eager(model, images, case.dtype) for name, model in cast.items()}
    if runtimes and device == "cpu" and not case.training:
        file = folder / f"{case.preset}-{case.batch}-{case.size}.onnx"
        runs |= entrants.cpu_runtimes(theirs, images, case.dtype, file)

    errors = {name: (run() - expected).abs().max().item() for name, run in runs.items() if "DeiT" not in name}
    tolerance = 1e-4 if case.dtype == torch.float32 else 0.15
    held = [name for name in errors if case.dtype != torch.int8 or name.startswith("tnt")]  # peers' int8 is reported
    if wrong := {name: errors[name] for name in held if not errors[name] < tolerance}:
        raise SystemExit(f"{case}: logits differ from timm's by {wrong}")
    if case.training:  # the first layer's gradient has passed through every block
        got, wanted = ours.word_embedding.proj.weight.grad, theirs.pixel_embed.proj.weight.grad
        if not (got - wanted).norm() < tolerance * wanted.norm():
            raise SystemExit(f"{case}: gradients differ from timm's")
    return runs, facts | {"errors": errors}


def race(runs: dict[str, entrants.Run], rounds: int, device: str) -> dict[str, list[float]]:
    """Seconds per call. Each round runs everyone once, in a new order, so that noise is shared."""
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds + 1):
        for name in random.sample(list(runs), len(runs)):
            # Short calls are first repeated, while the last entrant's threads stop spinning.
            settled = time.perf_counter() + 0.2
            while min(seconds[name], default=0) < 0.5 and time.perf_counter() < settled:
                _finish(runs[name], device)
            start = time.perf_counter()
            _finish(runs[name], device)
            seconds[name].append(time.perf_counter() - start)
    return {name: times[1:] for name, times in seconds.items()}


def _finish(run: entrants.Run, device: str) -> None:
    run()
    if device != "cpu":
        torch.accelerator.synchronize(device)


def table(results: dict[str, dict]) -> str:
    lines = [
        "| Case | Entrant | Median, ms | Quartiles, ms "
        "| Time ÷ fastest TNT peer | Time ÷ DeiT-S | Share of peak | Saved MiB/image |",
        "| --- " * 8 + "|",
    ]
    for case, result in results.items():
        medians = {name: np.median(times) for name, times in result["seconds"].items()}
        peer = min((t for name, t in medians.items() if name.startswith("timm")), default=np.nan)
        deit = medians.get("DeiT-S eager")
        peak = max(result["peak_gflops"].values())
        for name, times in result["seconds"].items():
            low, median, high = np.percentile(times, [25, 50, 75])
            share = "" if "DeiT" in name else f"{result['gflop'] / median / peak:.0%}"
            saved = result.get("saved_mib_per_image", {}).get(name)
            lines.append(
                f"| {case} | {name} | {median * 1e3:.1f} | {low * 1e3:.1f} to {high * 1e3:.1f} "
                f"| {median / peer:.2f} | {f'{median / deit:.2f}' if deit else ''} "
                f"| {share} | {f'{saved:.1f}' if saved else ''} |"
            )
    return "\n".join(lines) + "\n"


def plot(results: dict[str, dict]) -> Figure:
    rows = -(-len(results) // 2)
    figure = Figure(figsize=(11, 1.9 * rows), layout="constrained")
    for index, (case, result) in enumerate(results.items()):
        axes = figure.add_subplot(rows, 2, index + 1)
        ranked = dict(sorted(result["seconds"].items(), key=lambda item: -np.median(item[1])))
        low, median, high = np.percentile(list(ranked.values()), [25, 50, 75], axis=1) * 1e3
        colours = ["tab:orange" if name.startswith("tnt") else "tab:gray" for name in ranked]
        axes.barh(list(ranked), median, xerr=[median - low, high - median], color=colours)
        axes.set_title(f"{case} (ms: median and quartiles)", fontsize=10)
    return figure


def main(
    cases: tuple[str, ...] = tuple(CASES),
    rounds: int = 9,
    threads: int = 2,
    compiled: bool = True,
    runtimes: bool = True,
    device: str = "cuda" if torch.cuda.is_available() else "cpu",
    out: Path = Path("runs/benchmark"),
) -> None:
    """Runs the race. `compiled` includes timm under torch.compile, which takes minutes to build.

    `runtimes` includes timm under OpenVINO and ONNX Runtime.
    """
    torch.set_num_threads(threads)
    random.seed(0)
    kind = torch.device(device).type
    if kind == "cuda":
        tnt.use_kernel(True, gpu=True)
    out.mkdir(parents=True, exist_ok=True)
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        for name in cases:
            case = CASES[name]
            if case.only_on not in ("", kind):
                print(f"{name}: skipped, it runs only on {case.only_on}")
                continue
            if case.dtype == torch.bfloat16 and device == "cpu" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
                print(f"{name}: skipped, this processor has no bfloat16")
                continue
            torch.manual_seed(0)
            runs, facts = line_up(case, Path(folder), device, compiled, runtimes)
            side = 2048 if device == "cpu" else 8192
            products = entrants.matrix_products(torch.float32 if case.dtype == torch.int8 else case.dtype, device, side)
            seconds = race(runs | products, rounds, device)
            peaks = {route: 2 * side**3 / 1e9 / np.median(seconds.pop(route)) for route in products}
            results[name] = {"seconds": seconds, "peak_gflops": peaks, **facts}
            print(
                table({name: results[name]}),
                f"GFLOP/s: { {k: round(v) for k, v in peaks.items()} }\n",
                f"Largest error of a logit: { {k: float(f'{v:.2g}') for k, v in facts['errors'].items()} }\n",
                sep="",
                flush=True,
            )
            (out / "results.json").write_text(json.dumps(results, indent=1))
    (out / "results.md").write_text(table(results), encoding="utf-8")
    plot(results).savefig(out / "results.png", dpi=80)


if __name__ == "__main__":
    tyro.cli(main)
