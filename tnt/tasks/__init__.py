"""What a model can learn. A task is one file here, named as `TNTConfig.task` names it, with one `Task` as `TASK`."""

import pkgutil
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tnt.model.config import TNTConfig
    from tnt.tasks._base import Task


def names() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_"))


def kind_named(name: str) -> "type[Task]":
    if name not in names():
        raise ValueError(f"task must be one of {tuple(names())}, got {name!r}")
    return import_module(f"{__name__}.{name}").TASK


def task_of(config: "TNTConfig") -> "Task":
    return kind_named(config.task)(config)
