"""The methods, and everything needed to write another one."""

from cilbench.methods.config import MethodConfig, Range, Recipe
from cilbench.methods.interface import Method
from cilbench.methods.parts.heads import LinearHead
from cilbench.methods.parts.losses import distillation
from cilbench.methods.registry import register
from cilbench.methods.roles import auxiliary, teacher_of, training_only
from cilbench.methods.stages import Batch, Fit, Pool, Stage, Train
from cilbench.protocols.protocol import Protocol
from cilbench.protocols.schedule import Task

__all__ = [
    "Batch",
    "Fit",
    "LinearHead",
    "Method",
    "MethodConfig",
    "Pool",
    "Protocol",
    "Range",
    "Recipe",
    "Stage",
    "Task",
    "Train",
    "auxiliary",
    "distillation",
    "register",
    "teacher_of",
    "training_only",
]
