"""What a table or a figure must say about its runs, with all that they share said once."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from cilbench.reporting.grouping import Arena, grouped


class Conditions(NamedTuple):
    caption: str
    footnote: str
    details: str


def seeds_sentence(counts: set[int]) -> str:
    """`counts` are the numbers of seeds behind the cells."""
    if counts == {1}:
        return "One seed."
    return f"Mean ± SD over {min(counts) if len(counts) == 1 else 'n'} seeds." if counts else ""


def conditions_of(arenas: Sequence[Arena]) -> Conditions:
    has_notes = any(series.label != series.label_without_memory for arena in arenas for series in arena.series)
    facts, departures = (
        _once(arenas, lambda arena: _facts(arena, has_notes)),
        _once([each for each in arenas if each.departures], lambda own: own.departures),
    )
    noted = {
        (note, series.setup.method.title): 0
        for own in arenas
        for series in own.series
        for note in series.setup.method.notes
    }
    return Conditions(
        caption=sentences(facts and f"With {facts}.", departures and f"* is not the standard protocol: {departures}."),
        footnote=sentences(
            *(
                f"{', '.join(title for _, title in own)} with {note}."
                for note, own in grouped(noted, lambda pair: pair[0]).items()
            )
        ),
        details=_once(arenas, _data) and f"Data: {_once(arenas, _data)}.",
    )


def sentences(*parts: str) -> str:
    return " ".join(filter(None, parts))


def _once(arenas: Sequence[Arena], describe: Callable[[Arena], list[str]]) -> str:
    """First what holds for all, then the rest, with the arenas that it holds for."""
    each = [describe(arena) for arena in arenas]
    shared = [fact for fact in each[0] if all(fact in own for own in each)] if each else []
    rests = [
        (", ".join(fact for fact in own if fact not in shared), arena) for own, arena in zip(each, arenas, strict=True)
    ]
    others = [
        f"{rest} on {' and '.join(arena.title for _, arena in own)}"
        for rest, own in grouped(rests, lambda pair: pair[0]).items()
        if rest
    ]
    return "; ".join(filter(None, [", ".join(shared), *others]))


def _facts(arena: Arena, has_notes: bool) -> list[str]:
    """The standard conditions that it keeps."""
    protocol, departed = arena.series[0].setup.protocol, {text.split()[0] for text in arena.departures}
    rules = {series.setup.protocol.exemplars for series in arena.series} - {None}
    unnoted = {
        series.setup.protocol.exemplars for series in arena.series if series.label == series.label_without_memory
    }
    facts = {"backbone": protocol.backbone, "augment": f"{protocol.augment} augmentation"}
    for rule in unnoted & rules if arena.names_exemplars else ():
        facts["exemplars"] = f"exemplars {rule}" + " unless noted" * has_notes
    return [text for name, text in facts.items() if name not in departed]


def _data(arena: Arena) -> list[str]:
    data = arena.series[0].setup.data
    copy = f"{data.name}, " if data.name and not arena.schedule.is_custom else ""
    leaked = f", {data.in_both:,} in both" if data.in_both else ""
    return [f"{copy}{data.split} ({data.train_images:,} training images, {data.test_images:,} scored{leaked})"]
