import pytest
import torch
from support import ON_CPU, close, grown, protocol_of, tensor
from torch import nn

from cilbench.engine.growth import build, grow
from cilbench.engine.modes import set_modes
from cilbench.methods import Batch
from cilbench.methods.beef import Beef, BeefConfig
from cilbench.methods.parts.backbones import Backbone

BATCH = Batch(tensor([[1, 2], [2, 0]]).view(2, 1, 1, 2), torch.tensor([0, 3]))


class Flat(Beef):
    def new_backbone(self):
        return Backbone(nn.Flatten(), 2)


def example(**settings):
    protocol = protocol_of("custom_b0_inc2", classes=4)
    method = build(Flat, BeefConfig(tau=2, lambda_=1, langevin_noise=0, **settings), protocol, ON_CPU)
    grow(method, protocol.tasks[0], ON_CPU)
    method.head.weight.data, method.head.bias.data = torch.eye(2), tensor([0.5, -0.5])
    grow(method, protocol.tasks[1], ON_CPU)
    method.local_head.weight.data = tensor([[2, -1], [1, 1], [-1, 1], [1, 0], [0, 1], [-1, 0], [0, -1]])
    method.local_head.bias.data = tensor([0.3, 0.1, 0.2, 0, 0, 0, 0])
    method.fusion["alpha"].data, method.fusion["beta"].data = tensor([0.5]), tensor([-0.2])
    return method


@pytest.mark.parametrize(
    ("steps", "expected"),
    [(0, [2, 1, 0, 2]), (1, [2.002305, 0.999149, -0.000123, 2.000938]), (3, [2.006914, 0.997437, -0.000370, 2.002815])],
)
def test_worked_negatives(steps, expected):
    close(example(langevin_steps=steps).negatives(BATCH.images).flatten(), expected)


def test_worked_losses_and_merge():
    method = example()
    terms = method.expansion_loss(BATCH) | method.energy_loss(BATCH)
    close(torch.stack([terms["ce"], terms["energy"], method.fusion_loss(BATCH)["ce"]]), [3.881095, 3.266000, 6.289701])
    with torch.no_grad():
        method.finish(method.task)
    close(method.head.weight, [[1, 0, 3, -1.5], [0, 1, 3, -1.5], [0, 0, 1, 1], [0, 0, -1, 1]])
    close(method.head.bias, [0.25, 0.25, 0.1, 0.2])
    close(method(BATCH.images), [[1.25, 2.25, 3.1, 1.2], [8.25, 6.25, 2.1, -1.8]])


def test_negatives_stay_finite_when_the_network_is_confident():
    assert example().negatives(1000 * BATCH.images).isfinite().all()


def test_old_classes_map_to_their_task():
    method = grown("beef", protocol_of("custom_b3_inc2", classes=9, backbone="resnet8"), 4)
    assert method.local_label.tolist() == [0, 0, 0, 1, 1, 2, 2, 3, 4]


def test_expansion_runs_no_old_branch_and_tracks_two_batches_a_step():
    method = grown("beef", protocol_of("custom_b0_inc2", backbone="resnet8"), 3)
    set_modes(method, method.stages(method.task)[0])
    for branch in method.branches[:-1]:
        branch.register_forward_pre_hook(lambda *_: pytest.fail("an old branch ran"))
    for loss in method.stages(method.task)[0].losses:
        loss(Batch(torch.randn(6, 3, 8, 8), torch.arange(6)))
    assert method.branches[-1].layers[0].norm.num_batches_tracked == 2


def test_the_imagenet_batch_shrinks_as_published():
    methods = [
        grown("beef", protocol_of("imagenet100_b50_inc10"), tasks, device=torch.device("meta")) for tasks in range(1, 7)
    ]
    assert [method.stages(method.task)[0].recipe.batch_size for method in methods] == [512, 512, 341, 255, 204, 170]
