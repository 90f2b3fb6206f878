"""Transformer in Transformer for PyTorch. The names here are the public interface."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tnt.data.folders import ImageFolder as ImageFolder
    from tnt.data.transforms import preprocess as preprocess
    from tnt.deploy.exporting import export as export
    from tnt.deploy.optimized import optimize as optimize
    from tnt.deploy.prediction import predict as predict
    from tnt.factory import tnt_b as tnt_b
    from tnt.factory import tnt_nano as tnt_nano
    from tnt.factory import tnt_s as tnt_s
    from tnt.factory import tnt_ti as tnt_ti
    from tnt.kernels.switch import use_kernel as use_kernel
    from tnt.model.blocks import InnerBlock as InnerBlock
    from tnt.model.blocks import OuterBlock as OuterBlock
    from tnt.model.blocks import TNTBlock as TNTBlock
    from tnt.model.config import TNTConfig as TNTConfig
    from tnt.model.embeddings import SentenceEmbedding as SentenceEmbedding
    from tnt.model.embeddings import WordEmbedding as WordEmbedding
    from tnt.model.network import TNT as TNT
    from tnt.training.api import train as train
    from tnt.training.evaluation import evaluate as evaluate
    from tnt.weights.loading import load as load
    from tnt.weights.native import save as save
    from tnt.weights.vit import from_vit as from_vit

# Each name is imported on first use, so that `tnt --help` need not wait for torch.
_PUBLIC = {
    "kernels.switch": ["use_kernel"],
    "model.config": ["TNTConfig"],
    "model.embeddings": ["WordEmbedding", "SentenceEmbedding"],
    "model.blocks": ["InnerBlock", "OuterBlock", "TNTBlock"],
    "model.network": ["TNT"],
    "weights.loading": ["load"],
    "weights.native": ["save"],
    "weights.vit": ["from_vit"],
    "factory": ["tnt_nano", "tnt_ti", "tnt_s", "tnt_b"],
    "data.folders": ["ImageFolder"],
    "data.transforms": ["preprocess"],
    "deploy.exporting": ["export"],
    "deploy.optimized": ["optimize"],
    "deploy.prediction": ["predict"],
    "training.api": ["train"],
    "training.evaluation": ["evaluate"],
}
_HOMES = {name: module for module, names in _PUBLIC.items() for name in names}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tnt' has no attribute {name!r}")
    return getattr(_import_module(f"tnt.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
