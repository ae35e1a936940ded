import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import protocol_of

from cilbench.methods import Recipe
from cilbench.protocols.memory import ExemplarRule
from cilbench.protocols.metrics import Accuracy, summarise
from cilbench.protocols.schedule import Schedule, class_order


def test_a_remainder_makes_a_shorter_last_task():
    assert [task.new_classes for task in protocol_of("cub_b100_inc30").tasks] == [100, 30, 30, 30, 10]


def test_a_base_equal_to_the_step_is_b0():
    assert protocol_of("cifar100_b20_inc20") == protocol_of("cifar100_b0_inc20")


@given(st.integers(0, 40), st.integers(1, 40), st.integers(41, 300))
def test_tasks_cover_every_class_once(base, step, classes):
    tasks = Schedule.parse(f"custom_b{base}_inc{step}").split(classes)
    assert [label for task in tasks for label in range(task.old_classes, task.classes)] == list(range(classes))
    assert tasks[0].new_classes == (base or step)
    assert all(task.new_classes == step for task in tasks[1:-1])


@pytest.mark.parametrize(
    ("classes", "start"),
    [(100, [68, 56, 78, 8, 23]), (200, [168, 136, 51, 9, 183]), (10, [4, 2, 7, 6, 0, 3, 5, 8, 9, 1])],
)
def test_class_order_is_the_fields(classes, start):
    assert class_order(classes, 1993)[: len(start)] == start


@pytest.mark.parametrize(
    ("name", "backbone", "exemplars"),
    [
        ("cifar100_b0_inc10", "resnet18", "2,000 in total"),
        ("cifar100_b50_inc10", "resnet18", "20 per class"),
        ("cub_b0_inc20", "resnet18", "20 per class"),
        ("cub-official_b100_inc20", "resnet18-fine", "20 per class"),
        ("imagenet1000_b0_inc100", "resnet18", "20,000 in total"),
        ("imagenet100_b50_inc10", "resnet18-fine", "20 per class"),
    ],
)
def test_standard_conditions(name, backbone, exemplars):
    protocol = protocol_of(name)
    assert (protocol.backbone, str(protocol.exemplars)) == (backbone, exemplars)


@given(st.lists(st.integers(1, 50), min_size=1, max_size=30), st.integers(1, 500))
def test_a_total_is_never_exceeded(sizes, total):
    held = ExemplarRule(count=total, per="total").held(sizes)
    assert sum(held) <= total
    assert all(count <= size for count, size in zip(held, sizes, strict=True))


def curve(*rows):
    return [Accuracy(top1=sum(row) / len(row), top5=None, old=None, new=row[-1], by_task=row) for row in rows]


def test_metrics():
    two = summarise(curve([90], [60, 80]))
    assert (two.last, two.avg, two.forgetting, two.backward_transfer) == (70, 80, 30, -30)
    # The first task peaks after the second, and the second is best at the end.
    three = summarise(curve([50], [70, 40], [60, 45, 90]))
    assert (three.forgetting, three.backward_transfer) == (2.5, 7.5)
    one = summarise(curve([90]))
    assert (one.forgetting, one.backward_transfer) == (None, None)


def test_recipes_scale_and_decay():
    stepped = Recipe(epochs=170, lr=0.1, milestones=(2, 120)).scaled(0.1)
    assert (stepped.epochs, stepped.milestones) == (17, (1, 12))
    assert [stepped.lr_at(epoch) for epoch in (0, 1, 11, 12)] == pytest.approx([0.1, 0.01, 0.01, 0.001])
    assert [Recipe(epochs=3, lr=0.1).lr_at(epoch) for epoch in range(3)] == pytest.approx([0.1, 0.075, 0.025])
