"""The methods, and everything needed to write another one."""

from cilbench.methods.core.config import FromScratch, MethodConfig, Range, Recipe
from cilbench.methods.core.interface import Method
from cilbench.methods.core.registry import register
from cilbench.methods.core.roles import Scratch, auxiliary, teacher_of, training_only
from cilbench.methods.core.stages import Batch, Drawn, Fit, Pool, Replays, Stage, Train, Visit
from cilbench.methods.parts.heads import LinearHead
from cilbench.methods.parts.losses import distillation
from cilbench.protocols.protocol import Protocol
from cilbench.protocols.schedule import Task

__all__ = [
    "Batch",
    "Drawn",
    "Fit",
    "FromScratch",
    "LinearHead",
    "Method",
    "MethodConfig",
    "Pool",
    "Protocol",
    "Range",
    "Recipe",
    "Replays",
    "Scratch",
    "Stage",
    "Task",
    "Train",
    "Visit",
    "auxiliary",
    "distillation",
    "register",
    "teacher_of",
    "training_only",
]
