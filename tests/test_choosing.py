"""Which runs a table shows, under which names, and beside which quoted figures."""

from pathlib import Path

import pytest
from records import write_record
from support import QUICK

from cilbench.protocols.memory import ExemplarRule
from cilbench.records.record import finished_records
from cilbench.reporting.plots import figures


def at(epc):
    return {"conditions": {"exemplars": epc and ExemplarRule(count=epc, per="class")}}


def labels(cli, options="", *more):
    return [
        line.split("|")[1].strip() for line in cli(f"table --format markdown {options}", *more).out.splitlines()[2:-2]
    ]


@pytest.fixture
def after_a_study():
    for protocol in ("cub_b0_inc100", "cub_b150_inc50"):
        for method, epc in (("create", 20), ("fecam", None), ("icarl", 20)):
            write_record(method, 50, protocol=protocol, **at(epc))
    for epc in (10, 3):
        write_record("create", 40, protocol="cub_b150_inc50", **at(epc))


def test_a_method_under_the_same_conditions_is_one_row(cli, after_a_study):
    assert labels(cli) == ["CREATE", "CREATE (10 per class)", "CREATE (3 per class)", "FECAM", "ICARL"]
    assert labels(cli, "--where epc=20") == ["CREATE", "FECAM", "ICARL"]
    assert labels(cli, "--where epc=10,3 --methods fecam,create --rename", "create=Ours, a=b") == [
        "FECAM",
        "Ours, a=b (10 per class)",
        "Ours, a=b (3 per class)",
    ]


def test_where_a_seed_a_precision_or_a_setting(cli):
    for seed in (1, 2, 3):
        write_record("a", 10 * seed, seed, changed={"beta": 4.0})
        write_record("a", 5, seed, changed={"beta": 2.5})
        write_record("b", 7, seed, precision="bf16")
    rows = cli("table --where a.beta=4 --where seed=1 --where seed=3 --format json").rows
    assert [(row["method"], row["n"], row["last"]) for row in rows] == [("a", 2, 20), ("b", 2, 7)]
    assert labels(cli, "--where precision=bf16 --where backbone=resnet18") == ["B"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--where sed=1", "did you mean 'seed'?"),
        ("--where epc=7", "no run has epc=7; the values are: 20, 10, 3"),
        ("--where epc", "NAME=VALUE"),
        ("--rename craete=Ours", "did you mean 'create'?"),
        ("--quoted gone.csv", "cannot read gone.csv"),
    ],
)
def test_a_choice_that_matches_nothing_is_named(cli, after_a_study, options, message):
    result = cli(f"table {options}")
    assert (result.status, message in result.err) == (2, True), result.err


def test_the_newest_version_is_shown_and_an_undone_edit_is_the_newest_again(cli, tiny):
    def run(value):
        body = f"class Mine(Replay):\n    unused = {value}"
        Path("mine.py").write_text(f"from cilbench.methods.replay import Replay\n{body}")
        command = f"run --methods mine.py:Mine --protocol custom_b0_inc3 {QUICK} --format json --data {tiny}"
        return cli(command).rows[0]["version"]

    def shown(options=""):
        return [row["version"] for row in cli(f"table --methods mine.py:Mine --format json {options}").rows]

    first, second = run(1), run(2)
    assert (shown(), shown(f"--where version={first}")) == ([second], [first])
    assert "left out 1 runs of older versions of mine" in cli("table").err
    assert sorted(shown("--all-versions")) == sorted([first, second])
    assert run(1) == first
    assert shown() == [first]


QUOTED = [
    "Method,Protocol,Last,Avg,#P,Source",
    "TagFex,cub_b0_inc100,61.5,70,11.2,Zheng et al.",
    "X,cub_b0_inc100,,3,,",
]


@pytest.mark.parametrize(
    "spell",
    [
        "\n".join,
        lambda lines: "\ufeff" + "\r\n".join(["From papers", "", *lines]).replace(",", ";").replace(".5", ",5"),
        lambda lines: "\n".join(lines).replace("61.5", "61.50%").replace("11.2", "11.2 M").replace(",,3", ",N/A,3"),
    ],
)
def test_quoted_rows_are_marked_and_ranked_only_on_request(cli, spell):
    write_record("a", 50)
    write_record("b", 40)
    Path("others.csv").write_text(spell(QUOTED), newline="")
    apart, together = (cli(f"table --quoted others.csv --format latex {more}").out for more in ("", "--rank-quoted"))
    assert r"A & 1.23 & \textbf{50.00} & \textbf{70.00}" in apart
    assert r"TagFex$^\dagger$ {[}1{]} & 11.20 & 61.50 & 70.00" in apart
    assert "{[}1{]} Zheng et al." in apart
    assert r"A & 1.23 & \underline{50.00} & \textbf{70.00}" in together
    assert r"11.20 & \textbf{61.50} & \textbf{70.00}" in together
    assert [row["quoted"] for row in cli("table --quoted others.csv --format json").rows] == [False, False, True, True]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("Y,cub_b0_inc100,high,1,,", "line 4: last is 'high'"),
        ("Y,cub_b0_inc100,101,1,,", "line 4: last is '101'"),
        ("Y,cub_b0_in100,1,1,,", "line 4: unknown protocol"),
        ("Y,cub_b0_inc100,61,5,70,1,11,2,Z", "line 4: more cells"),
        ("X,cub_b0_inc100,,4,,", "line 4: X on cub_b0_inc100 has other figures"),
    ],
)
def test_a_bad_quoted_line_is_named(cli, line, message):
    Path("others.csv").write_text("\n".join([*QUOTED, line]))
    assert message in cli("table --quoted others.csv").err


def test_a_method_has_one_colour_and_marker_in_every_figure(after_a_study):
    write_record("mine", 30, protocol="cub_b150_inc50")
    records, looks = finished_records(Path("results")), {}
    for chosen in (records, records[::-1], records[2:]):
        for _, figure in figures(chosen, ["curve", "mb"]):
            (legend,) = figure.legends
            for text, line in zip(legend.get_texts(), legend.legend_handles, strict=True):
                looks.setdefault(text.get_text().split()[0].strip(":"), set()).add(
                    (line.get_color(), line.get_marker())
                )
    assert [len(own) for own in looks.values()] == [1] * 4
    assert len(set.union(*looks.values())) == 4


def test_classes_of_one_name_in_two_files_are_two_methods(cli, tiny):
    versions = {}
    for number, method in enumerate(("replay", "my code/v1.py:Replay", "my code/v2.py:Replay")):
        Path("my code").mkdir(exist_ok=True)
        Path(f"my code/v{number}.py").write_text(
            f"from cilbench.methods import replay\nclass Replay(replay.Replay): n = {number}"
        )
        (row,) = cli(f"run --protocol custom_b0_inc3 {QUICK} --format json --data {tiny} --methods", method).rows
        versions[method] = row["version"]
    assert {row["version"] for row in cli("table --format json").rows} == {*versions.values()}
    assert [row["version"] for row in cli("table --methods v1.py:Replay --format json").rows] == [
        versions["my code/v1.py:Replay"]
    ]
