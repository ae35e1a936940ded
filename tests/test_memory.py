from pathlib import Path

import pytest
from support import QUICK

from cilbench.records.record import finished_records


def memory(cli, options):
    return {row["method"]: row for row in cli(f"memory --format json {options}").rows}


def test_the_supplements_figures(cli):
    rows = memory(cli, "--methods create,fecam,pass,beef,der --protocol cifar100_b50_inc10 --epc 3")
    assert (rows["create"]["params"], rows["create"]["exemplar_bytes"]) == (14_445_632, 921_600)
    assert (rows["fecam"]["statistic_bytes"], rows["fecam"]["params"]) == (105_062_400, 11_168_832)
    assert (rows["pass"]["statistic_bytes"], rows["pass"]["exemplars"]) == (204_804, 0)
    assert rows["pass"]["model_bytes"] - 4 * rows["pass"]["params"] == 615_600
    assert rows["pass"]["training_bytes"] == 4 * 11_168_832
    assert (rows["beef"]["backbone_params"], rows["beef"]["params"]) == (67_012_992, 67_012_992 + 307_300)
    assert rows["beef"]["training_bytes"] == 4 * (5_130 + 2_565 + 51_300 + 10)
    assert rows["der"]["total_bytes"] == rows["beef"]["total_bytes"]
    assert rows["create"]["exemplar_epc"] == 3


@pytest.mark.parametrize(
    ("schedule", "exemplars"), [("b0_inc5", 13_466), ("b0_inc10", 7_431), ("b0_inc20", 4_414), ("b50_inc10", 5_017)]
)
def test_the_surveys_exemplar_numbers(cli, schedule, exemplars):
    options = f"--protocol cifar100_{schedule} --backbone resnet32"
    budget = memory(cli, f"--methods der --memory-total 2000 {options}")["der"]["survey_bytes"] / 2**20
    rows = memory(cli, f"--methods icarl,der --budget-mb {budget} --count survey {options}")
    assert (rows["icarl"]["exemplars_allowed"], rows["der"]["exemplars_allowed"]) == (exemplars, 2000)


def test_a_budget_beyond_the_data_is_saturated(cli):
    rows = memory(cli, "--methods replay,der --protocol cifar100_b0_inc10 --budget-mb 440")
    assert [(row["saturated"], row["exemplars"]) for row in rows.values()] == [(True, 50_000), (False, 4_000)]


def test_a_budget_holds_after_every_task(cli, tiny):
    cli(f"run --methods icarl,create --protocol custom_b0_inc2 {QUICK} --budget-mb 0.0035 --count extra --data", tiny)
    records = finished_records(Path("results"))
    assert [record.setup.protocol.exemplars.count for record in records] == [19, 11]  # iCaRL pays for its means
    assert all(0 < task.footprint.extra_bytes <= 0.0035 * 2**20 for record in records for task in record.tasks)


def test_memo_and_foster_are_charged_for_what_they_score_with(cli):
    options = "--protocol cifar100_b0_inc10 --backbone resnet32"
    rows = memory(cli, f"--methods memo,foster --budget-mb {24_684_160 / 2**20} --count survey {options}")
    assert [(row["backbone_params"], row["exemplars_allowed"]) for row in rows.values()] == [
        (3_626_896, 3312),
        (463_504, 7431),
    ]
    boosted = memory(cli, f"--methods foster --set foster.scored=boosted {options}")["foster"]
    assert (boosted["params"], boosted["statistic_bytes"]) == (2 * 463_504 + 129 * 100, 0)
    assert boosted["model_bytes"] == 4 * (boosted["params"] + 463_504 + 65 * 100)


def test_the_statistics_of_frozen_feature_methods(cli):
    rows = memory(
        cli, "--methods simplecil,fecam,acil --protocol cifar100_b0_inc10 --backbone timm:vit_base_patch16_224"
    )
    acil = 8 * (8192**2 + 2 * 100 * 8192 + 1) + 4 * 768 * 8192
    assert [row["statistic_bytes"] for row in rows.values()] == [307_200, 236_236_800, acil]
