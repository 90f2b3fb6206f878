"""Classifies a photo with an exported model, without torch or tnt.

pip install numpy onnxruntime pillow
python examples/onnx_predict.py model.onnx photo.jpg
"""

import json
import sys

import numpy as np
import onnxruntime
from PIL import Image, ImageOps


def preprocess(path: str, settings: dict) -> np.ndarray:
    """Covers ordinary 8-bit photos. tnt's own reader also scales 16-bit ones and applies CMYK profiles."""
    photo = ImageOps.exif_transpose(Image.open(path)).convert("RGBA")
    photo = Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo)
    photo = photo.convert("L" if settings["in_chans"] == 1 else "RGB")
    height, width = settings["input_size"]
    w, h = (int(side / settings["crop_fraction"] + 1e-6) for side in (width, height))
    if settings["keep_aspect"]:
        w, h = max(w, h * photo.width // photo.height), max(h, w * photo.height // photo.width)
    if settings.get("fit", "crop") != "crop":
        scale = min(width / photo.width, height / photo.height)
        w, h = (width, height) if settings["fit"] == "stretch" else (max(1, round(side * scale)) for side in photo.size)
    left, top = round((w - width) / 2), round((h - height) / 2)
    photo = photo.resize((w, h), Image.Resampling[settings["interpolation"].upper()])
    means = np.broadcast_to(settings["mean"], settings["in_chans"])
    canvas = Image.new(photo.mode, (width, height), tuple(round(255 * mean) for mean in means))
    canvas.paste(photo, (-left, -top))
    pixels = np.atleast_3d(canvas) / 255
    return ((pixels - settings["mean"]) / settings["std"]).transpose(2, 0, 1).astype(np.float32)


if __name__ == "__main__":
    model_path, photo_path = sys.argv[1:]
    session = onnxruntime.InferenceSession(model_path, providers=["CPUExecutionProvider"])
    metadata = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
    if metadata.get("task", "classify") != "classify":
        sys.exit(f"{model_path} is for the task {metadata['task']}, and this example classifies")
    [[logits]] = session.run(None, {"images": preprocess(photo_path, metadata["preprocessing"])[None]})
    odds = np.exp(logits - logits.max())
    for index in np.argsort(-odds)[:5]:
        print(f"{odds[index] / odds.sum():.4f} {metadata['class_names'][index]}")
