"""#P and bytes, counted on a method's real tensors."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from cilbench.engine.modes import tracks_statistics
from cilbench.methods import Method, Protocol
from cilbench.methods.core.backbone import Backbone
from cilbench.methods.core.roles import Role, with_roles
from cilbench.protocols.memory import BYTES_PER_PARAMETER, Footprint, image_bytes


def images_held(method: Method[Any], protocol: Protocol, class_sizes: Sequence[int]) -> list[int]:
    """How many images of each class seen stay with the method."""
    if method.keeps == "all images":
        return list(class_sizes)
    return protocol.exemplars.held(class_sizes) if protocol.exemplars else [0] * len(class_sizes)


def exemplar_bytes(method: Method[Any]) -> int:
    """An image, and the numbers that are kept with it."""
    return image_bytes(method.protocol.side) + BYTES_PER_PARAMETER * method.kept_per_image


def footprint(method: Method[Any], exemplars: int) -> Footprint:
    parameters: Counter[Role] = Counter()
    statistic_bytes = 0
    counted: set[int] = set()
    saved = {id(tensor) for tensor in method.state_dict(keep_vars=True).values()}
    backbone_parameters: dict[int, int] = {}
    in_backbones = {part for module in method.modules() if isinstance(module, Backbone) for part in module.modules()}
    # Most needed first, so that a tensor which two modules share is charged once, at its dearest.
    for module, role in sorted(with_roles(method), key=lambda pair: pair[1].value):
        is_kept = role in (Role.PREDICTS, Role.AUXILIARY)
        # As in the papers, a network's own buffers, such as BatchNorm's running statistics, are not charged.
        charged = is_kept and not tracks_statistics(module) and module not in in_backbones
        for tensor in module.parameters(recurse=False):
            parameters[role] += 0 if id(tensor) in counted else tensor.numel()
            counted.add(id(tensor))
        for buffer in module.buffers(recurse=False):
            if charged and id(buffer) in saved:
                statistic_bytes += buffer.numel() * buffer.element_size()
        if module in in_backbones and role is Role.PREDICTS:
            backbone_parameters |= {id(tensor): tensor.numel() for tensor in module.parameters(recurse=False)}
    if method.headline == "nme":
        statistic_bytes += BYTES_PER_PARAMETER * method.task.classes * method.feature_dim
    return Footprint(
        params=parameters[Role.PREDICTS],
        backbone_params=sum(backbone_parameters.values()),
        model_bytes=BYTES_PER_PARAMETER * (parameters[Role.PREDICTS] + parameters[Role.AUXILIARY]),
        exemplars=exemplars,
        exemplar_bytes=exemplars * exemplar_bytes(method),
        statistic_bytes=statistic_bytes,
        training_bytes=BYTES_PER_PARAMETER * (parameters[Role.TRAINING_ONLY] + parameters[Role.TEACHER]),
    )
