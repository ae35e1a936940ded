"""`cilbench paper`: plans every table and figure of a file, trains what is missing, and writes them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from cilbench.files import write_text
from cilbench.launch.grid import raise_failures, run_plans
from cilbench.planning.options import MEMORY_OPTIONS, Experiment, assignments, listed, overlaid, relative_to
from cilbench.planning.plans import Plan, Reads, make_plans
from cilbench.planning.repeating import conditions
from cilbench.protocols.datasets import CUSTOM, DATASETS
from cilbench.protocols.errors import UsageError, unknown
from cilbench.protocols.published import Published
from cilbench.protocols.schedule import Schedule
from cilbench.protocols.values import digest
from cilbench.records.table import Table
from cilbench.reporting.captions import conditions_of, seeds_sentence, sentences
from cilbench.reporting.cells import cells
from cilbench.reporting.columns import DEFAULT_COLUMNS, check_columns
from cilbench.reporting.comparison import comparison_table
from cilbench.reporting.document import save_document, save_figure_float
from cilbench.reporting.grouping import NamedRecord, arenas
from cilbench.reporting.latex import tabular
from cilbench.reporting.plots import KINDS, figures
from cilbench.reporting.render import save_table
from cilbench.reporting.selection import Choice, quoted_figures, renamed
from cilbench.studies import questions
from cilbench.studies.paper_file import FigurePart, PaperFile, Part, Row, TablePart
from cilbench.studies.questions import Question, Runs, flat

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PlannedPart:
    part: TablePart | FigurePart
    question: Question
    row_titles: list[str | None]
    """For each of the question's plans."""


class Paper:
    """All of its mistakes are found when it is made, before any training."""

    def __init__(self, file: PaperFile, given: dict[str, Any]) -> None:
        """`given` are the command line's options, which win over the file's."""
        self.file, self.given, self.reads = file, given, Reads()
        self.plan = partial(make_plans, reads=self.reads)
        stand_in = {"methods": "any", "protocol": "any"}
        Experiment.of(**given | stand_in | {"data": None})
        with file.top.named():
            Experiment.of(**stand_in | file.options | {"data": None})
        self.parts = []
        for part, place in file.parts:
            with place.named():
                self.parts.append(self._planned(self._with_names(part)))
        self.plans = [plan for each in self.parts for plan in each.question.plans]
        for setting in Experiment.of(**stand_in, set=overlaid(file.options, given).get("set")).set:
            if setting.partition(".")[0] not in {plan.kind.name for plan in self.plans}:
                raise UsageError(f"{file.top.path}: the setting '{setting}' is for no method in this paper")

    def _with_names(self, part: TablePart | FigurePart) -> TablePart | FigurePart:
        """`rename` and `versus` may spell a method as its row does."""

        def name(reference: str) -> str:
            (placed,) = relative_to(self.file.top.path, {"methods": [reference]})["methods"]
            return self.reads.method(placed).kind.name if ".py:" in reference else reference

        versus = {"versus": name(part.versus)} if isinstance(part, TablePart) and part.versus else {}
        return part.model_copy(update={"rename": {name(key): title for key, title in part.rename.items()}, **versus})

    def _planned(self, part: TablePart | FigurePart) -> PlannedPart:
        titles: list[str | None] = []
        quoted: list[Published] = []
        if part.study:
            question = self._study(part)
        else:
            plans: list[Plan] = []
            for row in list[Row | None](part.rows) or [None]:
                own = {"methods": [row.method], **row.options} if row else {}
                for experiment in self._experiments(part.options, own):
                    made = self.plan(experiment)
                    plans, titles = plans + made, titles + [row.title if row else None] * len(made)
            quoted = _quoted(part, plans) if isinstance(part, TablePart) else []
            question = Question("runs", plans, partial(_comparison, part, quoted), [], plans[0].experiment.count)
        _check_names(part, [plan.kind.name for plan in question.plans], [figure.method for figure in quoted])
        _check_rows(part, question.plans, titles)
        if isinstance(part, FigurePart) and part.kind not in KINDS:
            raise unknown("kind of figure", part.kind, KINDS)
        if isinstance(part, FigurePart) and part.kind == "stability" and len(question.plans[0].protocol.tasks) == 1:
            raise UsageError("'stability' needs a protocol with more than one task")
        for plan in question.plans:
            plan.footprint  # noqa: B018  Building it shows a bad setting.
        return PlannedPart(part, question, titles or [None] * len(question.plans))

    def _study(self, part: Part) -> Question:
        options = part.options
        values = listed(options.pop("epc", "20,10,5,3")) if part.study == "epc" else []
        experiment, *more = self._experiments(options, {}, sets_memory=part.study == "epc" or bool(part.mb))
        if more:
            raise UsageError("a study takes one protocol")
        if part.study == "epc":
            return questions.epc_study(self.plan, experiment, values)
        if part.study == "budget":
            return questions.budget_study(self.plan, experiment, part.mb, part.match)
        if part.study == "stability":
            return questions.stability_study(self.plan, experiment)
        vary = [f"{name}={value}" for name, given in part.vary.items() for value in listed(given)]
        return questions.ablation_study(self.plan, experiment, vary)

    def _experiments(self, options: dict[str, Any], row: dict[str, Any], sets_memory: bool = False) -> list[Experiment]:
        """One for each protocol, since each dataset has a `data` of its own. What defines a row wins over all."""
        top, given = self.file.options, self.given
        if sets_memory:
            top, given = ({k: v for k, v in own.items() if k not in MEMORY_OPTIONS} for own in (top, given))
        merged = overlaid(overlaid(overlaid(top, options), given), row)
        data = merged.pop("data", None)
        whole = Experiment.of(**merged)
        names = {self.reads.method(reference).kind.name for reference in whole.methods}
        # Settings from further out may be for the methods of other rows.
        own = Experiment.of(**merged | {"set": row.get("set") if row else options.get("set")}).set
        settings = {name: value for name, value in whole.set.items() if name in own or name.partition(".")[0] in names}
        return [
            whole.but(protocol=protocol, set=settings, data=_data_for(protocol, data)) for protocol in whole.protocol
        ]

    def run_table(self) -> Table:
        """The runs that it needs, each once."""
        rows: dict[str, dict[str, Any]] = {}
        for each in self.parts:
            for plan, seed in ((own, seed) for own in each.question.plans for seed in own.experiment.seeds):
                exemplars, changed = str(plan.protocol.exemplars or "none"), plan.changed_settings.items()
                row = {"method": plan.kind.name, "protocol": plan.protocol.name, "seed": seed, "exemplars": exemplars}
                row["settings"] = ", ".join(f"{name}={value}" for name, value in changed)
                key = digest(row, plan.protocol.model_dump(), conditions(plan.experiment))
                users = rows.setdefault(key, row | {"for": []})["for"]
                users += [each.part.name] * (each.part.name not in users)
        data = [row | {"for": ", ".join(row["for"])} for row in rows.values()]
        caption = f"{len(data)} runs. Those that are finished will not be trained again."
        headers = [name.capitalize() for name in data[0]]
        return Table(headers, [cells(*row.values()) for row in data], caption, data, text_columns=len(headers))

    def write(self) -> list[Path]:
        """Trains what is missing, and returns the files that it wrote. If a run fails it writes none."""
        runs, experiment = run_plans(self.plans), self.plans[0].experiment
        raise_failures(flat(runs))
        out, remaining = experiment.out.expanduser(), iter(runs)
        folder, written = out / "papers" / self.file.name, []
        for each in self.parts:
            own = zip(islice(remaining, len(each.row_titles)), each.row_titles, strict=True)
            named = [
                [NamedRecord.of(one, title) for one in renamed(records, [], each.part.rename)[0]]
                for records, title in own
            ]
            save = _save_table if isinstance(each.part, TablePart) else _save_figure
            written.append(save(each, named, out, folder / each.part.name))
        return [*written, *save_document(self.file.title, written, folder / "paper.tex")]


def _comparison(part: Part, quoted: list[Published], runs: Runs) -> Table:
    assert isinstance(part, TablePart)
    figures = renamed([], quoted, part.rename)[1]
    return comparison_table(flat(runs), part.columns or DEFAULT_COLUMNS, figures, part.versus, part.rank_quoted)


def _save_table(planned: PlannedPart, runs: Runs, _: Path, stem: Path) -> Path:
    part, table = planned.part, planned.question.table(runs)
    table = table.captioned(part.caption, part.label or f"tab:{part.name}")
    write_text(stem.with_name(f"{stem.name}.tabular.tex"), tabular(table))
    return save_table(table, stem)


def _save_figure(planned: PlannedPart, runs: Runs, out: Path, stem: Path) -> Path:
    part, found = planned.part, arenas(flat(runs))
    assert isinstance(part, FigurePart)
    seeds, said = {len(series.records) for arena in found for series in arena.series}, conditions_of(found)
    caption = sentences(part.caption or KINDS[part.kind], seeds_sentence(seeds), said.caption, said.footnote)
    drawn = [figure for _, figure in figures(flat(runs), [part.kind], planned.question.count, out)]
    return save_figure_float(drawn, caption, part.label or f"fig:{part.name}", stem)


def _quoted(part: TablePart, plans: Sequence[Plan]) -> list[Published]:
    """The file's own, and ours for the table's methods, on the table's protocols."""
    protocols, methods = {plan.protocol.name for plan in plans}, [plan.kind.name for plan in plans]
    found = quoted_figures(Choice(published=part.published, quoted=part.quoted))
    return [each for each in found if each.protocol in protocols and (each.is_users or each.method in methods)]


def _check_names(part: TablePart | FigurePart, measured: list[str], quoted: list[str]) -> None:
    for name in part.rename.keys() - {*measured, *quoted}:
        raise unknown("method to rename", name, {*measured, *quoted})
    for setting in assignments(part.options.get("set", {})):
        if setting.partition(".")[0] not in measured:
            raise UsageError(f"the setting '{setting}' is for no method here")
    if isinstance(part, TablePart):
        check_columns(part.columns)
        if part.versus and part.versus not in measured:
            raise unknown("method to compare with", part.versus, set(measured))


def _check_rows(part: TablePart | FigurePart, plans: Sequence[Plan], titles: Sequence[str | None]) -> None:
    given = [row.title for row in part.rows if row.title]
    usual = {
        part.rename.get(plan.kind.name, plan.kind.title) for plan, own in zip(plans, titles, strict=False) if not own
    }
    for title in given:
        if given.count(title) > 1 or title in usual:
            raise UsageError(f"two rows have the title '{title}'")
    if isinstance(part, TablePart):
        protocols = [plan.protocol.name for plan in plans if plan.kind.name == part.versus]
        if len(set(protocols)) < len(protocols):
            raise UsageError(f"versus needs one row to compare with, and {part.versus} has several")


def _data_for(protocol: str, data: Any) -> Any:
    """`data` is one path for all, or a path for each dataset."""
    if not isinstance(data, dict):
        return data
    for name in data.keys() - {*DATASETS, CUSTOM}:
        raise unknown("dataset", name, [*DATASETS, CUSTOM])
    return data.get(Schedule.parse(protocol).dataset)
