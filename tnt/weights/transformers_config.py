"""What the JSON files that transformers writes say of a model."""

from dataclasses import asdict

from tnt._files import Document
from tnt.model.config import TNTConfig
from tnt.weights.document import describe, parse

PREPROCESSOR = "preprocessor_config.json"
PROBLEM_TYPES = {
    "classify": "single_label_classification",
    "multilabel": "multi_label_classification",
    "regress": "regression",
}
TASKS = {problem: task for task, problem in PROBLEM_TYPES.items()}
# The config fields that our image processor holds, and so may have changed.
PREPROCESSING = ("mean", "std", "value_range", "fit", "crop_fraction", "keep_aspect", "interpolation")


def labels_in(document: Document) -> list[str] | None:
    labels = document.get("id2label")
    return [str(labels[index]) for index in sorted(labels, key=int)] if labels else None


def to_entry(config: TNTConfig) -> Document:
    """What a transformers config holds under `tnt`. A trainer may change any weight, so none counts as untrained."""
    return {**describe(config, ()), "untrained": None}


def config_in(document: Document, origin: object) -> TNTConfig:
    """The config under `tnt`, with the labels and the problem type that transformers may have changed since."""
    config, labels = parse(document.get("tnt") or {}, origin).config, labels_in(document)
    if labels == [f"LABEL_{index}" for index in range(len(labels or ()))]:
        config = config.replace(num_classes=len(labels or ()), class_names=None)
    elif labels and tuple(labels) != config.labels:
        config = config.replace(class_names=labels)
    task = TASKS.get(document.get("problem_type") or "", config.task)
    if task == config.task or config.is_dense:
        return config
    return config.replace(task=task, thresholds=(), output_mean=(), output_std=())


def as_our_document(document: Document, preprocessor: Document, origin: object) -> Document:
    """Of a folder that our own transformers model saved."""
    config = config_in(document, origin)
    fields = {name: preprocessor[name] for name in PREPROCESSING if name in preprocessor}
    return {**to_entry(config), "config": asdict(config) | fields}
