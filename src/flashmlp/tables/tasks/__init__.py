"""Tasks, one class each: how a kind of target is encoded, decoded and scored."""

from flashmlp.tables.tasks.base import Task
from flashmlp.tables.tasks.classification import NO_LABEL, UNSEEN_LABEL, Classification
from flashmlp.tables.tasks.decisions import ArgMax, Decision, Identity, Threshold
from flashmlp.tables.tasks.inference import choose_task, infer_target
from flashmlp.tables.tasks.multilabel import MultilabelClassification
from flashmlp.tables.tasks.regression import Regression

TASKS: dict[str, type[Task]] = {task.name: task for task in (Classification, Regression, MultilabelClassification)}

__all__ = [
    "NO_LABEL",
    "TASKS",
    "UNSEEN_LABEL",
    "ArgMax",
    "Classification",
    "Decision",
    "Identity",
    "MultilabelClassification",
    "Regression",
    "Task",
    "Threshold",
    "choose_task",
    "infer_target",
]
