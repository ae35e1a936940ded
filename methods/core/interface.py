"""The interface between a method and the engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar, Literal, cast, final, get_args, get_type_hints

from torch import Tensor, nn

from cilbench.methods.core.backbone import Backbone
from cilbench.methods.core.config import MethodConfig, Range
from cilbench.methods.core.stages import Stage
from cilbench.protocols.protocol import Protocol
from cilbench.protocols.schedule import Task


class Method[ConfigT: MethodConfig](nn.Module, ABC):
    """A network that grows, and the stages that train it.

    For each task the engine calls `grow`, runs `stages`, calls `finish`, updates the exemplars and evaluates.
    A method never touches a loader, an optimiser, a device, a file or the test set, and all the state that it learns
    is a parameter or a buffer.
    """

    name: ClassVar[str]
    """What users type. `register` sets it; otherwise it is the class's name in lower case."""
    title: ClassVar[str]
    """What tables print."""
    keeps: ClassVar[Literal["exemplars", "no images", "all images"]] = "exemplars"
    headline: ClassVar[Literal["head", "nme"]] = "head"
    """Whose accuracy tables show: `classify`'s, or that of the nearest mean of exemplars."""
    needs_vit: ClassVar[bool] = False
    """Declares that the backbone must be one of timm's plain Vision Transformers."""
    tunable: ClassVar[dict[str, Range]] = {}
    """Ranges for the method's own settings, by the names that users type."""
    frozen_features: ClassVar[bool] = False
    """Declares that `features` is the output of `self.backbone`, which only a `Train` stage may change. Without such a
    stage, a pre-trained backbone then passes over the data once for all runs. Not inherited."""
    first_task: ClassVar[str | None] = None
    """Built-in methods that give the same name train the same first task, which reads no setting but its recipe, and
    so it is trained once for them all. Not inherited."""
    config_type: ClassVar[type[MethodConfig]] = MethodConfig
    """Taken from `Method[SomeConfig]`, or from a subclass's annotation `config: SomeConfig`."""

    task: Task
    """The task being learnt."""
    kept_per_image = 0
    """How many float32 numbers stay with each image, as `Batch.kept`. Set in `build`, and charged for each exemplar."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.name, cls.title = cls.__name__.lower(), vars(cls).get("title", cls.__name__)
        # A subclass may change what these two vouch for.
        cls.frozen_features, cls.first_task = vars(cls).get("frozen_features", False), vars(cls).get("first_task")
        declared = [argument for base in vars(cls).get("__orig_bases__", ()) for argument in get_args(base)]
        if "config" in cls.__annotations__:
            declared.append(get_type_hints(cls)["config"])
        for candidate in declared:
            if isinstance(candidate, type) and issubclass(candidate, MethodConfig):
                cls.config_type = candidate

    def __init__(self, config: ConfigT, protocol: Protocol, make_backbone: Callable[[], Backbone]) -> None:
        super().__init__()
        self.config = config
        self.protocol = protocol
        self._make_backbone = make_backbone
        self.build()

    @classmethod
    def defaults(cls, protocol: Protocol) -> ConfigT:
        """The settings for a protocol, before the user's overrides."""
        return cast(ConfigT, cls.config_type())

    @classmethod
    def pretrained_defaults(cls, protocol: Protocol) -> ConfigT:
        """The settings on a pre-trained backbone. Only `FromScratch` recipes differ from `defaults`."""
        config, is_vit = cls.defaults(protocol), "vit" in protocol.backbone or "deit" in protocol.backbone
        recipes = {name: recipe.for_pretrained(is_vit) for name, recipe in config.recipes().items()}
        return config.departing("recipes capped for pre-trained weights", **recipes)

    @final
    @classmethod
    def defaults_on(cls, protocol: Protocol) -> ConfigT:
        return cls.pretrained_defaults(protocol) if protocol.pretrained else cls.defaults(protocol)

    @classmethod
    def search_space(cls, config: ConfigT) -> dict[str, Range]:
        """What `cilbench tune` varies: every stage's learning rate about its default, and `tunable`."""
        rates = {f"{name}.lr": Range(recipe.lr / 10, recipe.lr * 3) for name, recipe in config.recipes().items()}
        return rates | cls.tunable

    def new_backbone(self) -> Backbone:
        """The protocol's network, with its pre-trained weights if it has any."""
        return self._make_backbone()

    def build(self) -> None:
        """Create the modules that exist before any class does."""
        self.backbone = self.new_backbone()

    @abstractmethod
    def grow(self, task: Task) -> None:
        """Make room for the task's classes. Only this changes shapes, and it reads neither data nor tensor values."""

    @abstractmethod
    def stages(self, task: Task) -> list[Stage]:
        """What to run for the task, in order."""

    def finish(self, task: Task) -> None:
        """Adjust weights after the stages, without data or gradients."""

    @property
    def feature_dim(self) -> int:
        return self.backbone.dim

    def features(self, images: Tensor) -> Tensor:
        """What `classify`, `Fit` stages, NME and by default herding read: N x `feature_dim`."""
        return self.backbone(images)

    def fixed_parts(self) -> Sequence[nn.Module]:
        """Networks from images to N x D features that will not change again.

        Each passes over a test image once for as long as its weights stay the same. Their outputs are then further
        arguments of `features`, which computes them itself when it gets none.
        """
        return []

    def herding_features(self, images: Tensor) -> Tensor:
        return self.features(images)

    def classify(self, features: Tensor) -> Tensor:
        """A score for each class seen; the highest is the prediction."""
        return self.get_submodule("head")(features)

    def forward(self, images: Tensor) -> Tensor:
        return self.classify(self.features(images))
