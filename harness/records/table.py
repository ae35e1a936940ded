"""A table as content, before any format is chosen. Studies store theirs."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple


class Cell(NamedTuple):
    text: str
    rank: int | None = None
    """0 for the best in its column and 1 for the second."""


@dataclass
class Table:
    headers: list[str]
    rows: list[list[Cell]]
    caption: str
    data: list[dict[str, Any]]
    """The same content unrounded, one flat row each, for CSV and JSON."""
    groups: list[tuple[str, int]] = field(default_factory=list)
    """Titles above the last headers, each with the number of columns that it spans."""
    text_columns: int = 1
    rule_before: int | None = None
    """The row at which a second section starts."""
    lead: str = ""
    """The start of the caption, which a user's own text replaces. The conditions follow it."""
    footnote: str = ""
    details: str = ""
    """What a paper has no room for. In LaTeX it is a comment."""
    label: str = ""

    @property
    def all_text(self) -> str:
        return " ".join(filter(None, [self.caption, self.footnote, self.details]))

    def captioned(self, lead: str, label: str) -> "Table":
        caption = (lead or self.lead) + self.caption.removeprefix(self.lead)
        return replace(self, caption=caption, lead=lead or self.lead, label=label or self.label)

    def flat_headers(self) -> list[str]:
        titles = [title for title, span in self.groups for _ in range(span)]
        titles = [""] * (len(self.headers) - len(titles)) + titles
        return [f"{title} {header}".strip() for title, header in zip(titles, self.headers, strict=True)]
