"""A saved folder while it is written, after a crash, and after an edit by hand."""

import json
import os
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from helpers import same_weights, tiny

import tnt

posix_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's file names and pipes")


@contextmanager
def after_each_step(action):
    """Calls `action` whenever a name in a folder has changed."""

    def watched(function):
        def call(*arguments, **options):
            function(*arguments, **options)
            action()

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "link", "unlink"):
            patch.setattr(os, name, watched(getattr(os, name)))
        yield


def assert_one_of(loaded, models):
    [match] = [model for model in models if torch.equal(model.norm.weight, loaded.norm.weight)]
    assert loaded.config == match.config
    same_weights(loaded, match)


@pytest.fixture(params=[True, False], ids=["links", "no links"])
def hard_links(request, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError("this file system has no hard links")

    if not request.param:
        monkeypatch.setattr(os, "link", refuse)
    return request.param


@pytest.mark.parametrize("names", [None, ("x", "y", "z")], ids=["same config", "other names"])
def test_a_reader_finds_one_whole_model_at_each_step_of_a_save(tmp_path, names, hard_links):
    models, seen = (tiny(), tiny(class_names=names)), []
    tnt.save(models[0], tmp_path)
    sources = [tmp_path, tmp_path / "model.safetensors"][: 1 + hard_links]
    with after_each_step(lambda: seen.extend(map(tnt.load, sources))):
        tnt.save(models[1], tmp_path)
    assert len(seen) > 3
    for loaded in seen:
        assert_one_of(loaded, models)
    same_weights(seen[-1], models[1])


def test_writers_and_a_reader_share_a_folder(tmp_path):
    models = [tiny(class_names=[f"{name}{index}" for name in "abc"]) for index in range(3)]
    tnt.save(models[0], tmp_path)
    end = time.monotonic() + 1

    def keep_saving(model):
        while time.monotonic() < end:
            tnt.save(model, tmp_path)

    with ThreadPoolExecutor(3) as pool:
        writers = [pool.submit(keep_saving, model) for model in models]
        while time.monotonic() < end:
            assert_one_of(tnt.load(tmp_path), models)
        assert [writer.result() for writer in writers] == [None] * 3
    assert sorted(os.listdir(tmp_path)) == ["README.md", "config.json", "model.safetensors"]


def test_a_second_writer_waits_for_the_first(tmp_path):
    first, second, later = tiny(), tiny(num_classes=5), []
    tnt.save(tiny(), tmp_path)

    def start_the_second():
        if not later:
            later.append(pool.submit(tnt.save, second, tmp_path))
            with pytest.raises(TimeoutError):
                later[0].result(0.3)

    with ThreadPoolExecutor(1) as pool, after_each_step(start_the_second):
        tnt.save(first, tmp_path)
        later[0].result()
    same_weights(tnt.load(tmp_path), second)


def test_a_save_that_was_killed_between_two_renames_still_counts_as_a_model(photos, tmp_path):
    old, run = tiny(), tmp_path / "run"
    tnt.save(old, run)
    (run / "model.safetensors").rename(run / ".previous.safetensors")
    (run / ".saving").touch()
    options = {"model": tiny(), "epochs": 1, "workers": 0}
    with pytest.raises(FileExistsError, match="--overwrite"):
        tnt.train(photos, run, **options)
    with pytest.raises(FloatingPointError):
        tnt.train(photos, run, overwrite=True, lr=1e18, **options)
    same_weights(tnt.load(run), old)
    assert tnt.train(photos, run, overwrite=True, **options).config.class_names == ("blue", "green", "red")
    assert not (run / ".previous.safetensors").exists()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda d: d["config"].update(outer_heads=4), "outer_heads=2, not 4"),
        (lambda d: d["config"].update(mean=[0.1]), "mean"),
        (lambda d: d["config"].update(class_names=["a", "b"]), "2 class_names"),
        (lambda d: d["config"].update(class_names=["a", "b"], num_classes=2), "wrong shape"),
        (lambda d: d.update(untrained=["head"]), "untrained"),
        (lambda d: d.pop("format"), "config.json"),
    ],
)
def test_an_edit_that_the_weights_contradict_is_refused(tmp_path, edit, message):
    tnt.save(tiny(), tmp_path)
    document = json.loads((tmp_path / "config.json").read_text())
    edit(document)
    (tmp_path / "config.json").write_text(json.dumps(document))
    with pytest.raises(ValueError, match=message):
        tnt.load(tmp_path)


def test_weights_beside_another_models_config_load_only_as_a_file(tmp_path):
    tnt.save(tiny(), tmp_path / "one")
    tnt.save(tiny(outer_heads=4), tmp_path / "two")
    shutil.copy(tmp_path / "two/config.json", tmp_path / "one")
    with pytest.raises(ValueError, match="another model"):
        tnt.load(tmp_path / "one")
    assert tnt.load(tmp_path / "one/model.safetensors").config.outer_heads == 2


@posix_only
def test_names_that_are_not_utf8(tmp_path):
    name = os.fsdecode(b"caf\xe9")
    model = tiny(class_names=[name, "b", "c"])
    tnt.save(model, tmp_path / name)
    assert_one_of(tnt.load(tmp_path / name), [model])


@posix_only
def test_a_pipe_in_a_saved_folder_is_not_waited_for(tmp_path, patience):
    model = tiny()
    os.mkfifo(tmp_path / "README.md")
    tnt.save(model, tmp_path)
    for name in ("model.safetensors", "config.json"):
        (tmp_path / name).unlink()
        os.mkfifo(tmp_path / name)
        with pytest.raises(ValueError, match=f"{name} is no regular file"):
            tnt.load(tmp_path)
    with pytest.raises(ValueError, match="no regular file"):
        tnt.save(model, tmp_path)
