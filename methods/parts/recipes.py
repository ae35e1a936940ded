"""Training recipes that several methods start from."""

from cilbench.methods.config import Recipe

DIGITS_SOURCE = "none published; chosen on validation images of digits"
DIGITS = Recipe(epochs=30, lr=0.02, batch_size=32)
