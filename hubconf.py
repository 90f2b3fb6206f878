"""Entry points for torch.hub.load."""

from tnt import tnt_b, tnt_mini, tnt_nano, tnt_s, tnt_ti  # noqa: F401

dependencies = [
    "torch",
    "torchvision",
    "einops",
    "safetensors",
    "huggingface_hub",
    "filelock",
    "lazy_loader",
    "pydantic",
    "tqdm",
]
