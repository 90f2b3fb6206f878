"""Links, special files and very large images in class folders."""

import os
import sys

import pytest
from helpers import COLOURS, close, tiny
from PIL import Image

import tnt

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's links and pipes")


@pytest.mark.parametrize("target", ["../unmounted/yellow", "yellow", ".", ".."])
def test_a_class_that_is_a_link_to_nowhere_or_back_is_reported(photos, caplog, target):
    (photos / "yellow").symlink_to(target)
    folder = tnt.ImageFolder(photos)
    assert (folder.classes, len(folder)) == (list(COLOURS), 24) and "yellow" in caplog.text


def test_links_to_classes_and_images_are_followed_and_never_in_circles(photos, tmp_path):
    (photos / "red").rename(tmp_path / "elsewhere")
    (photos / "red").symlink_to(tmp_path / "elsewhere")
    (photos / "red/again").symlink_to(photos / "red")
    (photos / "red/linked.png").symlink_to("0.png")
    assert len(tnt.ImageFolder(photos)) == 25


@pytest.mark.parametrize("name", ["odd.png", "odd"])
@pytest.mark.parametrize("linked", [False, True])
def test_a_pipe_is_reported_and_not_waited_for(photos, tmp_path, caplog, patience, name, linked):
    os.mkfifo(tmp_path / "pipe" if linked else photos / "red" / name)
    if linked:
        (photos / "red" / name).symlink_to(tmp_path / "pipe")
    assert tnt.evaluate(tiny(class_names=list(COLOURS)), photos)["count"] == 24
    assert f"red/{name}" in caplog.text


def test_an_image_that_is_a_link_to_nowhere_is_unreadable(photos):
    (photos / "red/lost.png").symlink_to("gone.png")
    model = tiny(class_names=list(COLOURS))
    with pytest.raises(ValueError, match=r"lost\.png"):
        tnt.evaluate(model, photos)
    assert len(tnt.evaluate(model, photos, skip_unreadable=True)["skipped"]) == 1


def test_a_tiff_above_pillows_limit_is_read_and_the_limit_stays(tmp_path, recwarn):
    limit, model = Image.MAX_IMAGE_PIXELS, tiny()
    for name, side in (("large.tif", 9600), ("small.png", 960)):
        picture = Image.new("L", (side, side), 200)
        picture.paste(30, (0, 0, side // 2, side // 4))
        picture.save(tmp_path / name, compression="packbits")
    close(*(tnt.preprocess(model, tmp_path / name) for name in ("large.tif", "small.png")), 0.03)
    assert limit == Image.MAX_IMAGE_PIXELS < 9600**2 and not recwarn
