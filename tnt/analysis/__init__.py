"""Looking inside a model: attention, attribution and figures. The names here are public."""

from tnt.analysis.attention import capture_attention, outer_rollout, word_rollout
from tnt.analysis.attribution import attribute
from tnt.analysis.figures import (
    plot_class_attention,
    plot_explanation,
    plot_inner_attention,
    plot_sentence_maps,
    plot_word_maps,
)

__all__ = [
    "attribute",
    "capture_attention",
    "outer_rollout",
    "plot_class_attention",
    "plot_explanation",
    "plot_inner_attention",
    "plot_sentence_maps",
    "plot_word_maps",
    "word_rollout",
]
