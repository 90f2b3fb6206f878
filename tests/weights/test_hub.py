"""The real hub client, against a server on loopback and, with --hub, against the hub."""

import hashlib
import json
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
import timm
import torch
from helpers import close, perturb, same_weights, tiny
from PIL import Image
from safetensors.torch import save
from skimage import data

import tnt


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The files that the server offers, by (repository, name). A number is an error's status."""
    files = {}

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            repository, _, rest = self.path[1:].partition("/resolve/")
            body = files.get((repository, rest.partition("/")[2]), 404)
            status, body = (body, b"") if isinstance(body, int) else (200, body)
            self.send_response(status)
            self.send_header("X-Repo-Commit", "a" * 40)
            if status == 404:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        local = partial(huggingface_hub.hf_hub_download, endpoint=f"http://127.0.0.1:{server.server_port}", token=False)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", local)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        yield files
        server.shutdown()


def test_pretrained_brings_weights_names_and_preprocessing(hub):
    theirs = perturb(timm.create_model("tnt_s_patch16_224"), 0.02).eval()
    repository = "timm/tnt_s_patch16_224.in1k"
    hub[repository, "model.safetensors"] = save(theirs.state_dict())
    hub[repository, "config.json"] = json.dumps({"pretrained_cfg": theirs.pretrained_cfg}).encode()

    model = tnt.tnt_s(pretrained=True)
    photo = Image.fromarray(data.chelsea())
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))
    expected = theirs(transform(photo)[None])[0].softmax(0).max(0)
    [best] = tnt.predict(model, photo, top_k=1)
    assert best == (model.config.class_names[expected.indices], pytest.approx(expected.values.item(), rel=1e-3))
    assert model.config.class_names[285] == "Egyptian cat"

    adapted = tnt.tnt_s(pretrained=True, num_classes=2, img_size=64)
    assert (adapted.config.class_names, adapted.config.grid) == (None, (4, 4))
    close(adapted.norm.weight, theirs.norm.weight, 0)


def test_a_saved_folder_works_as_a_repository(hub, tmp_path):
    model = tiny()
    tnt.save(model, tmp_path / "saved")
    hub.update({("someone/model", file.name): file.read_bytes() for file in (tmp_path / "saved").iterdir()})
    same_weights(tnt.load("someone/model"), model)


def test_no_weights_is_an_error_that_shows_the_way(hub, monkeypatch):
    with pytest.raises(ValueError, match=r"no published weights.*tnt\.load"):
        tnt.tnt_ti(pretrained=True)
    with pytest.raises(OSError, match=r"could not download timm/tnt_s_legacy.*tnt\.load"):
        tnt.tnt_s(pretrained=True, design="legacy")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(OSError, match=r"could not download timm/tnt_b.*tnt\.load"):
        tnt.tnt_b(pretrained=True)


def unless_refused(download):
    """Skips if the hub says that it will not give the files. Any other failure is ours to look into."""
    try:
        return download()
    except OSError as error:
        cause = error
        while cause is not None:
            if getattr(getattr(cause, "response", None), "status_code", None) in (401, 403, 429):
                pytest.skip(f"the hub refused: {error}")
            cause = cause.__cause__
        raise


@pytest.mark.parametrize(("status", "outcome"), [(403, pytest.skip.Exception), (404, OSError)])
def test_only_a_refusal_skips(hub, status, outcome):
    hub["timm/tnt_s_patch16_224.in1k", "config.json"] = status
    with pytest.raises((OSError, pytest.skip.Exception)) as raised:
        unless_refused(partial(tnt.tnt_s, pretrained=True))
    assert raised.type is outcome


@pytest.mark.hub
@pytest.mark.parametrize("factory", [tnt.tnt_s, tnt.tnt_b, partial(tnt.tnt_s, design="legacy")])
def test_the_published_weights_know_a_cat(factory):
    model = unless_refused(partial(factory, pretrained=True))
    with torch.no_grad():
        assert 281 <= model(tnt.preprocess(model, data.chelsea())[None]).argmax() <= 285
