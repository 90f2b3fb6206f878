"""Runs the Python in the README, the docs and the examples. Small local models stand in for downloads."""

import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers
from helpers import close, tiny, write_classes
from PIL import Image
from skimage import data

import tnt
from tnt import factory
from tnt.weights import hub

ROOT = Path(__file__).parents[1]


@pytest.fixture
def workspace(tmp_path, monkeypatch, trained_run):
    def download(repository, *_, **__):
        folder = tmp_path / "downloads" / repository
        if "dinov2" in repository:
            config = transformers.Dinov2Config(hidden_size=32, num_hidden_layers=2, num_attention_heads=2)
            transformers.Dinov2Model(config).save_pretrained(folder)
        else:
            tnt.save(tiny(), folder)
        return folder

    for module in (hub, factory):
        monkeypatch.setattr(module, "download", download)
    monkeypatch.chdir(tmp_path)
    write_classes(tmp_path / "photos", 4)
    write_classes(tmp_path / "more-photos", 2, seed=1)
    Image.fromarray(data.chelsea()).save("photo.jpg")
    rows = [
        f"{path},{path.parent.name},{at},{at // 2 % 6}" for at, path in enumerate(sorted(Path("photos").glob("*/*")))
    ]
    Path("photos.csv").write_text("\n".join(["image,label,grams,batch", *rows]))
    for name in ("images", "masks"):
        Path("cells", name).mkdir(parents=True)
    for at, path in enumerate(Path("photos").glob("*/*")):
        shutil.copy(path, f"cells/images/{at}.png")
        Image.open(path).getchannel(0).point(lambda level: 255 * (level > 128)).save(f"cells/masks/{at}.png")
    shutil.copytree(trained_run, "runs/photos")
    shutil.copy(ROOT / "hubconf.py", ".")


def check_grad_cam(names):
    """A class's map may be empty, but then that of the negated logit is not. Each is the paper's formula."""
    model, images, to_map = (names[name] for name in ("model", "images", "to_map"))
    assert names["heat"].shape == (1, 16, 16)
    layer, seen = model.blocks[-1].outer.norm1, []
    with layer.register_forward_hook(lambda _, __, tokens: seen.append(tokens)):
        [gradient] = torch.autograd.grad(model(images)[0, 0], seen[0])
    plain = (to_map(gradient).mean((2, 3), keepdim=True) * to_map(seen[0])).sum(1, keepdim=True).detach()
    sign = plain.flatten()[plain.abs().argmax()].sign()
    expected = torch.nn.functional.interpolate((sign * plain).relu(), 16, mode="bilinear")[0]
    with names["GradCAM"](model, [layer], to_map) as cam:
        heat = torch.tensor(cam(images, [lambda logits: sign * logits[0]]))
    close(heat, (expected - expected.min()) / (expected.max() - expected.min()), 1e-2)


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_snippets_run_and_links_lead_somewhere(page, workspace):
    text, names = page.read_text(encoding="utf-8"), {}
    snippets = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert snippets
    for snippet in snippets:
        exec(compile(snippet, page.name, "exec"), names)
    if "GradCAM" in names:
        check_grad_cam(names)
    prose = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
    assert [link for link in re.findall(r"\]\((?!http)([^)#]+)", prose) if not (page.parent / link).exists()] == []


@pytest.mark.parametrize(
    ("command", "result"),
    [
        ("finetune.py photos out", "out/model.safetensors"),
        ("own_loop.py photos out", "out/model.safetensors"),
        ("segmentation.py runs/cells 0.01", "runs/cells/masks/overlays/0.jpg"),
    ],
)
def test_examples(command, result, workspace, monkeypatch):
    monkeypatch.setattr(sys, "argv", command.split())
    runpy.run_path(str(ROOT / "examples" / sys.argv[0]), run_name="__main__")
    assert Path(result).exists()


def test_ablations_resume(workspace):
    script = runpy.run_path(str(ROOT / "examples/ablations.py"))
    for overrides, _ in script["VARIANTS"].values():
        tnt.tnt_mini(**overrides)
    for name in list(script["VARIANTS"])[2:]:
        del script["VARIANTS"][name]
    results = []
    for _ in range(2):
        script["main"](Path("photos"), Path("more-photos"), Path("out"), seeds=1, epochs=1)
        [checkpoint] = Path("out").glob("*/baseline-0/checkpoint.pt")
        results.append((Path("out/ablations.md").read_text(), checkpoint.stat().st_mtime_ns))
    assert results[0] == results[1] and "| no inner blocks |" in results[0][0]
    write_classes(Path("photos"), 4, seed=2)
    script["main"](Path("photos"), Path("more-photos"), Path("out"), seeds=1, epochs=1)
    assert len(list(Path("out").glob("*/baseline-0"))) == 2
