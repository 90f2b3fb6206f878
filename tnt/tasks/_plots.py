"""The tasks' pictures of a model's mistakes."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from tnt._drawing import literal

_MOST_CLASSES = 30


def confusion_matrix(cells: list[tuple[int, int, int]], names: Sequence[str], title: str, as_text: bool) -> Figure:
    """`cells` holds (true, predicted, images). Of many classes, the most confused are shown."""
    errors: Counter[int] = Counter()
    for true, predicted, images in cells:
        if true != predicted:
            errors.update({true: images, predicted: images})
    shown = sorted(sorted(range(len(names)), key=lambda index: -errors[index])[:_MOST_CLASSES])
    place = {label: index for index, label in enumerate(shown)}
    matrix = np.zeros((len(shown), len(shown)), int)
    for true, predicted, images in cells:
        if true in place and predicted in place:
            matrix[place[true], place[predicted]] = images

    labels = [literal(names[label], as_text) for label in shown]
    side = 2.5 + 0.42 * len(shown) + 0.1 * max(len(text) for text, _ in labels)
    figure = Figure(figsize=(side, side), layout="constrained")
    axes = figure.subplots()
    shares = matrix / np.maximum(matrix.sum(axis=1, keepdims=True), 1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for row, column in np.argwhere(matrix):
        colour = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, str(matrix[row, column]), ha="center", va="center", color=colour, size=8)
    for axis, rotation in ((axes.xaxis, 90), (axes.yaxis, 0)):
        axis.set_ticks(range(len(shown)), [text for text, _ in labels], rotation=rotation)
        for tick, (_, properties) in zip(axis.get_ticklabels(), labels, strict=True):
            tick.set(**properties)
    part = f"\nthe {len(shown)} most confused of {len(names)} classes" if len(shown) < len(names) else ""
    axes.set(xlabel="predicted", ylabel="true", title=title + part)
    return figure
