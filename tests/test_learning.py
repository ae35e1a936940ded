"""Default settings learn. They were chosen on validation images; these runs only check them."""

import pytest
from support import METHODS, VIT_METHODS

import cilbench

pytestmark = pytest.mark.learning

FROM_SCRATCH = [name for name in METHODS if name not in VIT_METHODS]
MARGINS = {"pass": 20, "simplecil": 20, "fetril": 15, "ssre": 15, "il2a": 15}


def test_the_main_job_on_digits():
    assert (cilbench.run("create,beef", "digits_b0_inc2", device="cpu")["last"] > 88).all()


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return tmp_path_factory.mktemp("digits")


@pytest.fixture
def last(out):
    return lambda method, **options: cilbench.run(method, "digits_b4_inc2", out=out, device="cpu", **options)["last"][0]


@pytest.mark.parametrize("method", [name for name in FROM_SCRATCH if name not in ("finetune", "lwf", "ewc", *MARGINS)])
def test_methods_with_a_memory_keep_old_classes(method, last):
    assert last(method) > 85


@pytest.mark.parametrize(("method", "margin"), MARGINS.items())
def test_the_others_beat_fine_tuning(method, margin, last):
    assert last(method) > last("finetune") + margin


def test_lwf_beats_fine_tuning_on_validation_images(out):
    """One seed says little, since both swing by ten points with the class order."""
    frame = cilbench.run("lwf,finetune", "digits_b4_inc2", out=out, device="cpu", validation=True, seeds=[1, 2, 3])
    last = frame.groupby("method")["last"].mean()
    assert last["lwf"] > last["finetune"] + 15


@pytest.mark.parametrize("method", ["pass", "il2a"])
def test_distillation_leaves_room_to_learn_new_classes(method, out):
    assert cilbench.run(method, "digits_b4_inc2", out=out, device="cpu")["new"][0] > 30


def test_bf16_learns_as_well_as_float32(last):
    assert last("create", precision="bf16") > last("create") - 3
