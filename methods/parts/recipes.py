"""Training recipes that several methods start from."""

from cilbench.methods.config import Recipe

DIGITS_SOURCE = "none published; ours for digits"
DIGITS = Recipe(epochs=30, lr=0.02, batch_size=32)
DIGITS_FROZEN = DIGITS.but(lr=0.002)
"""For a backbone that is frozen after the first task: a gentler rate keeps its features general."""

SURVEY_SOURCE = "the code of the CIL survey (Zhou et al., TPAMI 2024)"
SURVEY_BASE = Recipe(epochs=200, lr=0.1, milestones=(60, 120, 170))


def survey_recipe(epochs: int, *milestones: int) -> Recipe:
    """The survey's recipe for tasks after the first."""
    return Recipe(epochs=epochs, lr=0.1, milestones=milestones, weight_decay=2e-4)
