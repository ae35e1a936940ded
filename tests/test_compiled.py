"""`--compile` through the whole loop."""

import shutil

import pytest
import torch
from support import weights

import cilbench


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_compiled_steps_train_as_eager_ones_do(tiny, monkeypatch):
    compile_, steps = torch.compile, []

    def counting(loss, **options):
        compiled = compile_(loss, **options)
        return lambda batch: steps.append(len(batch.labels)) or compiled(batch)

    monkeypatch.setattr(torch, "compile", counting)
    settings = {"replay.base": {"batch_size": 20, "lr": 0.01}}
    options = {"data": tiny, "backbone": "resnet8", "epochs_scale": 0.01, "device": "cpu", "set": settings}
    compiled, eager = (
        cilbench.run("replay", "custom_b0_inc6", compile=mode, out=mode, **options).folder[0]
        for mode in ("kernels", "off")
    )
    assert steps == [20] * 4  # two epochs; the odd last batch of each stays eager
    torch.testing.assert_close(weights(compiled), weights(eager), atol=2e-3, rtol=1e-2)
