"""How many images of each class a stage may read. Planning and training both ask here."""

from collections.abc import Sequence

from cilbench.methods import Pool
from cilbench.protocols.errors import UsageError
from cilbench.protocols.memory import ExemplarRule


def pool_sizes(
    pool: Pool, held: Sequence[int], new_sizes: Sequence[int], rule: ExemplarRule | None
) -> tuple[list[int], list[int]]:
    """Counts for the old classes, of which `held` are stored, and for the new ones."""
    if pool is Pool.NEW:
        return [0] * len(held), list(new_sizes)
    if pool is Pool.NEW_AND_EXEMPLARS:
        return list(held), list(new_sizes)
    if rule is None:
        raise UsageError(f"a stage on {pool} needs a method that keeps exemplars")
    if pool is Pool.EXEMPLARS:
        return list(held), [0] * len(new_sizes)
    # The memory shrinks to make room for the new classes only after the task.
    quota = rule.quota(len(held) or len(new_sizes))
    if pool in (Pool.HELD_OUT, Pool.NOT_HELD_OUT):
        if held and quota < 2:
            raise UsageError(f"to hold images out, a method needs 2 exemplars per class, and {rule} is fewer")
        sizes = [*held, *new_sizes]
        # Without old classes nothing is held out, and a class always has an image left to train on.
        counts = [min(max(1, max(held) // 10), size - 1) if held else 0 for size in sizes]
        if pool is Pool.NOT_HELD_OUT:
            counts = [size - count for size, count in zip(sizes, counts, strict=True)]
        return counts[: len(held)], counts[len(held) :]
    if pool is Pool.BALANCED_RANDOM:
        quota = min(quota, *held, *new_sizes)
    return [min(quota, size) for size in held], [min(quota, size) for size in new_sizes]
