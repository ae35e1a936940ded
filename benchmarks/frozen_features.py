"""Images a second through a frozen ViT-B/16 in a run of SimpleCIL, against the bare model with bf16 weights.

python benchmarks/frozen_features.py
"""

import statistics
import tempfile
import timeit
from pathlib import Path

import timm
import torch
from timing import header, row, timed, write_noise

MODEL, IMAGES = "vit_base_patch16_224.augreg_in21k", 256


def main() -> None:
    model, ours, bare = timm.create_model(MODEL, num_classes=0).eval(), [], []
    with tempfile.TemporaryDirectory() as scratch:
        torch.save(model.state_dict(), weights := Path(scratch, "weights.pt"))  # time does not depend on them
        model, data = model.bfloat16(), write_noise(Path(scratch, "noise.npz"), 2, IMAGES // 2, 32, 1)
        options = ["--methods", "simplecil", "--protocol", "custom_b0_inc2", "--data", data, "--precision", "bf16"]
        for turn in range(3):
            run = timed(
                "run", *options, "--backbone", f"timm:{MODEL}", "--weights", weights, cache=Path(scratch, str(turn))
            )
            ours.append(IMAGES / run.records[0].tasks[0].stages[0].seconds)
            bare.append(max(bare_rate(model, size) for size in (8, 32)))
    header("ours", "bare, at its better batch size", "share %")
    row(statistics.median(ours), statistics.median(bare), 100 * statistics.median(ours) / statistics.median(bare))


@torch.inference_mode()
def bare_rate(model: torch.nn.Module, size: int) -> float:
    images = torch.randn(size, 3, 224, 224, dtype=torch.bfloat16)
    model(images)
    return 64 / timeit.timeit(lambda: model(images), number=64 // size)


if __name__ == "__main__":
    main()
