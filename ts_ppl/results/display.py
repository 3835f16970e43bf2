"""The tables of results, and how a result prints in a terminal and in a notebook."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from html import escape
from typing import Any

import numpy as np
import pandas as pd

from ts_ppl._core.labels import entry_names, flatten


def parameter_table(
    statistics: Mapping[str, Mapping[str, np.ndarray]], labels: pd.Index | None = None, **status: Any
) -> pd.DataFrame:
    """A table of ``statistics``, each a dict of arrays by site, with ``status`` as its last columns.

    For one data set: a row per parameter and a column per statistic. With ``labels``, the arrays have a
    leading axis and there is a row per data set: the first statistic under each parameter's name, then
    ``name_statistic``. Each ``status`` has one value per data set.
    """
    first = next(iter(statistics.values()))
    shapes = {name: np.shape(value)[labels is not None :] for name, value in first.items()}
    names = entry_names(shapes)
    flat = {statistic: flatten(values, shapes) for statistic, values in statistics.items()}
    if labels is None:
        table = pd.DataFrame(flat, index=pd.Index(names, name="parameter"))
    else:
        columns = [f"{name}_{statistic}" if i else name for i, statistic in enumerate(flat) for name in names]
        table = pd.DataFrame(np.concatenate(list(flat.values()), axis=1), index=labels, columns=columns)
    for name, values in status.items():
        table.insert(table.shape[1], name, values, allow_duplicates=True)  # a site may have the same name
    return table


@dataclass(frozen=True)
class Printout:
    """What a result shows, in this order. All of it is plain text, which is escaped for HTML.

    Attributes:
        heading: One or more lines.
        facts: Short descriptions by name, shown as a list.
        caption: A line above the table.
        digits: The significant digits of the table's numbers. By default pandas chooses, and also fits the
            table to the terminal.
        max_rows: Longer tables are shown by their ends.
    """

    heading: str
    table: pd.DataFrame
    facts: Mapping[str, str] = field(default_factory=dict)
    caption: str = ""
    digits: int | None = None
    max_rows: int = 20

    def text(self) -> str:
        width = max(map(len, self.facts), default=0) + 1
        facts = [f"  {name:<{width}} {fact}" for name, fact in self.facts.items()]
        table = repr(self.table) if self.digits is None else self.table.to_string(**self._format())
        return "\n".join(filter(None, [self.heading, *facts, self.caption, table]))

    def html(self) -> str:
        heading = "".join(f"<p>{escape(line)}</p>" for line in self.heading.splitlines())
        items = "".join(f"<li>{escape(name)}: {escape(fact)}</li>" for name, fact in self.facts.items())
        facts = f"<ul>{items}</ul>" if items else ""
        caption = f"<p>{escape(self.caption)}</p>" if self.caption else ""
        return heading + facts + caption + self.table.to_html(**self._format())

    def _format(self) -> dict[str, Any]:
        number = None if self.digits is None else f"{{:.{self.digits}g}}".format
        return {"float_format": number, "max_rows": self.max_rows}


class Printable(ABC):
    """A result that prints as its ``_printout``. A dataclass needs ``repr=False`` to inherit this."""

    @abstractmethod
    def _printout(self) -> Printout: ...

    def __repr__(self) -> str:
        return self._printout().text()

    def _repr_html_(self) -> str:
        return self._printout().html()
