"""What a CPU can prove about running on a GPU, and the checks that need one."""

import copy
from functools import partial

import pytest
import torch
from support import CPU, METHODS, grown, protocol_of, small_backbone
from torch._subclasses.fake_tensor import FakeTensorMode

import cilbench
from cilbench.engine.batches import random_batch
from cilbench.engine.device import place
from cilbench.engine.modes import training
from cilbench.methods import Train

PROTOCOL = protocol_of("custom_b0_inc2", side=16, backbone="resnet8")

pytestmark = pytest.mark.parametrize("name", METHODS)


def terms_of(stage, batch):
    return {name: term for loss in stage.losses for name, term in loss(batch).items()}


def training_stages(name, device=CPU):
    for tasks in (1, 3):
        method = grown(name, PROTOCOL, tasks, device=device)
        for index, stage in enumerate(method.stages(method.task)):
            if isinstance(stage, Train):
                with training(method, stage):
                    yield method, index, stage


def test_a_step_compiles_into_one_graph(name):
    for method, _, stage in training_stages(name):
        torch.compiler.reset()
        batch = random_batch(method, stage, 32, CPU)
        eager, losses = partial(terms_of, stage), []
        for loss in (eager, torch.compile(eager, fullgraph=True, backend="aot_eager")):
            state = copy.deepcopy(method.state_dict())
            torch.manual_seed(0)
            losses.append(sum(loss(batch).values()))
            losses[-1].backward()
            method.load_state_dict(state)
        torch.testing.assert_close(*losses, atol=1e-3, rtol=1e-3)


def test_forward_and_backward_read_no_values(name):
    for method, _, stage in training_stages(name, torch.device("meta")):
        sum(terms_of(stage, random_batch(method, stage, 32, "meta")).values()).backward()
        assert all(weight.grad.is_meta for weight in method.parameters() if weight.requires_grad)


def test_a_loss_runs_on_fake_cuda_tensors(name, monkeypatch):
    """A fake tensor has no values to read, and refuses to meet a tensor of another device."""
    # Autograd needs a real device even for fake tensors, so BEEF's sampler runs its forward half only.
    monkeypatch.setattr(torch.func, "grad", lambda function: lambda samples: function(samples) * samples)
    for method, _, stage in training_stages(name):
        with FakeTensorMode(), torch.no_grad():
            for module in method.modules():
                for tensors in (module._parameters, module._buffers):
                    tensors.update(
                        {
                            key: torch.empty(real.shape, dtype=real.dtype, device="cuda")
                            for key, real in tensors.items()
                            if real is not None
                        }
                    )
            terms = terms_of(stage, random_batch(method, stage, 32, "cuda"))
        assert {(term.device.type, term.shape) for term in terms.values()} == {("cuda", ())}


def test_bf16_agrees_with_float32_on_the_cpu(name, device, monkeypatch):
    def on_the_host(draw):  # since each device draws other numbers from one seed
        return lambda *shape, device=CPU, **options: draw(*shape, **options).to(device)

    for function in ("rand", "randint"):
        monkeypatch.setattr(torch, function, on_the_host(getattr(torch, function)))
    for method, index, stage in training_stages(name):
        torch.manual_seed(0)
        method.zero_grad()  # a copy takes no gradients along
        fast, batch = copy.deepcopy(method), random_batch(method, stage, 32, CPU)
        place(fast, torch.device(device), "bf16")
        results = []
        for network, own, where in ((method, stage, "cpu"), (fast, fast.stages(fast.task)[index], device)):
            torch.manual_seed(0)
            terms = terms_of(own, batch.map(lambda part, where=where: part.to(where)))
            (total := sum(terms.values())).backward()
            gradients = [weight.grad.flatten().cpu() for weight in network.parameters() if weight.grad is not None]
            results.append((total.item(), torch.cat(gradients)))
        assert results[1][0] == pytest.approx(results[0][0], rel=0.05)
        assert torch.cosine_similarity(results[0][1], results[1][1], dim=0) > 0.9


@pytest.mark.learning
def test_a_run_with_graphs_in_bf16_learns_as_a_plain_one_on_the_cpu(name, device):
    options = {"protocol": "digits_b6_inc4", "epochs_scale": 0.3, "backbone": small_backbone(name)}
    fast = cilbench.run(name, device=device, precision="bf16", compile="graphs", **options)
    assert fast["avg"][0] > cilbench.run(name, device="cpu", **options)["avg"][0] - 8
