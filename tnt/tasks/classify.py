"""One class for each image."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms import v2

from tnt._files import Document
from tnt.data.splits import Splits
from tnt.model.config import TNTConfig
from tnt.tasks._base import Mixer, Rows, Scores, Task

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Prediction(NamedTuple):
    label: str
    probability: float


class Classify(Task):
    metric, metric_title, figure_name = "top1", "top-1", "confusion"

    @classmethod
    def configure(cls, config: TNTConfig, splits: Splits) -> TNTConfig:
        if len(splits.record.classes) < 2:
            raise ValueError("training needs two classes or more: give the dataset a `classes` list")
        return config.replace(class_names=splits.record.classes)

    def collate(self, targets: Sequence[int]) -> Tensor:
        classes = self.config.num_classes
        if wrong := [label for label in targets if int(label) != label or not 0 <= label < classes]:
            raise ValueError(
                f"label {wrong[0]} does not fit {classes} classes: "
                "give the dataset a `classes` list, or the model the right num_classes"
            )
        return torch.tensor([int(label) for label in targets], dtype=torch.long)

    def mixer(self, mixup: float, cutmix: float) -> Mixer:
        kinds = ((v2.MixUp, mixup), (v2.CutMix, cutmix))
        return v2.RandomChoice([kind(alpha=a, num_classes=self.config.num_classes) for kind, a in kinds if a])

    def loss(self, outputs: Tensor, targets: Tensor, smoothing: float) -> Tensor:
        return F.cross_entropy(outputs, targets, reduction="sum", label_smoothing=smoothing)

    def measure(self, outputs: Tensor, targets: Tensor) -> Rows:
        return {
            "true": targets,
            "predicted": outputs.argmax(-1),
            "rank": (outputs.argsort(descending=True, stable=True) == targets[:, None]).int().argmax(-1),
            "loss": F.cross_entropy(outputs, targets, reduction="none").double(),
        }

    def scores(self, rows: Rows) -> Scores:
        return {"top1": _share(rows["rank"] == 0), "loss": rows["loss"].mean().item(), "count": len(rows["loss"])}

    def breakdown(self, rows: Rows, top_k: int) -> Document:
        k, names = min(top_k, self.config.num_classes), self.config.labels
        sizes, hits = Counter(rows["true"].tolist()), Counter(rows["true"][rows["rank"] == 0].tolist())
        per_class = {names[label]: {"top1": hits[label] / size, "count": size} for label, size in sorted(sizes.items())}
        return {"topk": _share(rows["rank"] < k), "k": k, "per_class": per_class}

    def describe_scores(self, result: Document) -> list[str]:
        return [
            "{count} images: top-1 {top1:.2%}, top-{k} {topk:.2%}, loss {loss:.4f}".format(**result),
            *(f"{each['top1']:8.2%} of {each['count']:<6} {name}" for name, each in result["per_class"].items()),
        ]

    def figure_data(self, rows: Rows) -> list[list[float]]:
        pairs = Counter(zip(rows["true"].tolist(), rows["predicted"].tolist(), strict=True))
        return [[*pair, images] for pair, images in pairs.items()]

    def figure(self, data: list[list[float]], title: str, as_text: bool = False) -> "Figure":
        from tnt.tasks._plots import confusion_matrix

        return confusion_matrix([(int(a), int(b), int(n)) for a, b, n in data], self.config.labels, title, as_text)

    def predictions(self, outputs: Tensor, top_k: int) -> list[list[Prediction]]:
        labels = self.config.labels
        best = outputs.softmax(-1).topk(min(top_k, len(labels)))
        return [
            [Prediction(labels[index], probability) for index, probability in zip(*row, strict=True)]
            for row in zip(best.indices.tolist(), best.values.tolist(), strict=True)
        ]

    def prediction_json(self, prediction: list[Prediction]) -> Document:
        return {"predictions": [each._asdict() for each in prediction]}

    def describe_prediction(self, prediction: list[Prediction]) -> str:
        return ", ".join(f"{label} {probability:.1%}" for label, probability in prediction)


def _share(hits: Tensor) -> float:
    return int(hits.sum()) / len(hits)


TASK = Classify
