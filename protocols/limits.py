"""Stated limits, far above real use, so that a slip of the keyboard is refused instead of filling the machine."""

from cilbench.protocols.errors import UsageError

MAX_CLASSES = 25_000
MAX_PIXELS_PER_IMAGE = 80_000_000
MAX_PARQUET_BYTES = 20 * 10**9
MAX_SIDE = 1024
MAX_RUNS = 10_000
MAX_EPOCHS = 100_000
MAX_BUDGET_MB = 10**9


def check_limit(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise UsageError(f"{count:,} {what}: the limit is {limit:,}")
