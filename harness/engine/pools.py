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
    # The memory shrinks to make room for the new classes only after the task.
    quota = rule.quota(len(held) or len(new_sizes))
    if pool is Pool.BALANCED_RANDOM:
        quota = min(quota, *held, *new_sizes)
    return [min(quota, size) for size in held], [min(quota, size) for size in new_sizes]
