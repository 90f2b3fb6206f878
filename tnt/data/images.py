"""The one image reader, for training and prediction alike."""

import io
import math
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError
from PIL.TiffImagePlugin import TiffImageFile

from tnt._files import StrPath

with suppress(ImportError):
    import pillow_heif

    pillow_heif.register_heif_opener()

MAX_PIXELS = 250_000_000
_WORKING_PIXELS = 64_000_000  # Pillow's own limit applies again when the picture is cropped

# Files with these endings are images, so failing to read one is an error. Others are told by content.
_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".apng", ".gif", ".webp", ".avif", ".bmp", ".tif", ".tiff"),
    *(".heic", ".heif", ".hif", ".jp2", ".jxl", ".ppm", ".pgm", ".pbm", ".pnm", ".tga", ".psd", ".svg"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".dcm"),
)
# The commonest first. Pillow's other formats are no photos, and some would start other programs.
_FORMATS = (
    "JPEG",
    "PNG",
    "WEBP",
    "TIFF",
    "BMP",
    "GIF",
    "AVIF",
    "HEIF",
    "JPEG2000",
    "PPM",
    "PSD",
    "ICO",
    "TGA",
)
_WIDTH, _HEIGHT, _BITS_PER_SAMPLE, _PHOTOMETRIC, _WHITE_IS_ZERO = 256, 257, 258, 262, 0  # from the TIFF standard
_UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Unreadable(ValueError):
    """A file that gives no image. The message has its name and the cause."""


def read_image(source: StrPath | Image.Image, least_side: int | None = None) -> Image.Image:
    """The picture as a viewer would show it: upright, 8-bit RGB, with transparency on white.

    With `least_side`, a JPEG is decoded at a reduced scale that keeps both sides that long, and a picture
    of more than 64 megapixels is reduced.
    """
    if isinstance(source, Image.Image):
        return _to_rgb(source)
    try:
        with _opened(source) as image:
            _allocate(image)
            if least_side:
                image.draft(None, (least_side, least_side))
            picture = _to_rgb(image)
        factor = math.ceil(math.sqrt(picture.width * picture.height / _WORKING_PIXELS)) if least_side else 1
        return picture.reduce(factor) if factor > 1 else picture
    except Exception as error:  # decoders raise all kinds on damaged files
        raise Unreadable(f"cannot read {source}: {_cause(source, error)}") from None


def regular(path: str) -> str:
    """The path, unless reading it could wait for ever, as for a pipe."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise Unreadable(f"cannot read {path}: it is no regular file")
    return path


def is_image(path: str) -> bool:
    if path.lower().endswith(_SUFFIXES):
        return True
    try:
        with _opened(path):
            return True
    except UnidentifiedImageError:
        return _is_heic(path)
    except (Image.DecompressionBombError, OSError):
        return True  # it may be one: reading it will name the cause
    except ValueError:
        return False  # text that happens to start like an image


@contextmanager
def _opened(path: StrPath) -> Iterator[Image.Image]:
    """`Image.open` without its size limit, which is below ours and belongs to the whole process."""
    Image.init()
    # Given a name, Pillow maps raw TIFFs into memory, and scrambles those that are stored turned.
    with open(path, "rb") as opened:
        file = opened if opened.seekable() else io.BytesIO(opened.read())
        prefix = file.read(16)
        for factory, accept in (Image.OPEN[name] for name in _FORMATS if name in Image.OPEN):
            try:
                if accept and (not (accepted := accept(prefix)) or isinstance(accepted, str)):
                    continue
                file.seek(0)
                image = factory(file, "")
            except (SyntaxError, IndexError, TypeError, struct.error):  # how a plug-in declines a file
                continue
            yield image
            return
    raise UnidentifiedImageError


def _allocate(image: Image.Image) -> None:
    """Checks our size limit. Pillow would apply its own to a TIFF that has no memory yet."""
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"it has more than {MAX_PIXELS // 10**6} megapixels")
    if isinstance(image, TiffImageFile) and image.width * image.height > _WORKING_PIXELS:
        image.im = Image.new(image.mode, (image.tag_v2[_WIDTH], image.tag_v2[_HEIGHT])).im


def _to_rgb(image: Image.Image) -> Image.Image:
    tiff_tags = dict(getattr(image, "tag_v2", {}))
    if image.mode == "I" and image.format != "PPM" and tiff_tags.get(_BITS_PER_SAMPLE) != (16,):
        raise ValueError("it has 32-bit integers, so black and white are unknown: rescale it to 8 or 16 bits")
    image.load()  # turns a TIFF upright
    # Pillow's exif_transpose also rewrites the EXIF, and so fails on faults in any other tag.
    with suppress(SyntaxError, struct.error, KeyError):  # no orientation, or no EXIF that can be parsed
        image = image.transpose(_UPRIGHT[image.getexif()[ExifTags.Base.Orientation]])
        image.info = {key: value for key, value in image.info.items() if key in ("icc_profile", "transparency")}
    if image.mode == "F" or image.mode.startswith("I"):
        image = _to_8_bits(image, tiff_tags)
    if image.mode == "CMYK" and image.info.get("icc_profile"):
        # Inks mean little without their profile. Viewers ignore a broken one.
        with suppress(ImageCms.PyCMSError):
            profile, srgb = io.BytesIO(image.info["icc_profile"]), ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, profile, srgb, outputMode="RGB") or image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")  # always a copy, free of the file


def _to_8_bits(image: Image.Image, tiff_tags: dict) -> Image.Image:
    """Scales deep grey from its whole range. Pillow's own conversion clips it at 255."""
    values = np.asarray(image)
    white = 1 if image.mode == "F" else 4095 if tiff_tags.get(_BITS_PER_SAMPLE) == (12,) else 65535
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(
            f"its values run from {values.min()} to {values.max()}, not within 0 to {white}, "
            "so black and white are unknown: rescale it to 8 or 16 bits"
        )
    grey = np.rint(values.astype(np.float32) * (255 / white)).astype(np.uint8)
    if tiff_tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO:
        grey = 255 - grey
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _cause(path: StrPath, error: Exception) -> str:
    if not isinstance(error, UnidentifiedImageError):
        return getattr(error, "strerror", None) or str(error) or type(error).__name__
    if os.path.getsize(path) == 0:
        return "the file is empty"
    if _is_heic(path) and "HEIF" not in Image.ID:
        return "HEIC needs another package: pip install pillow-heif"
    return "it is damaged, or in no supported image format"


def _is_heic(path: StrPath) -> bool:
    with open(path, "rb") as file:
        return file.read(12)[4:] in (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1", b"ftypmsf1")
