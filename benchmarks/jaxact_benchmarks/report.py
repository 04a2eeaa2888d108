"""Results as Markdown tables and JSON."""

import collections
import json
import pathlib
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import jax

Record = dict[str, Any]


def table(rows: Sequence[Mapping[str, Any]]) -> str:
    """A Markdown table, with a column for each key."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    lines = [columns, *([_cell(row.get(key, "")) for key in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if 100 <= abs(value) < 1e6 else f"{value:.3g}"
    return " ".join(str(value).split())


def device_name() -> str:
    return f"{jax.devices()[0].device_kind}, JAX {jax.__version__}"


def save(path: pathlib.Path, records: Sequence[Record]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"device": device_name(), "records": records}, indent=1))


_MEASURED = ("contender", "ms", "GB/s", "error")


def by_case(records: Sequence[Record]) -> list[Record]:
    """One row for each case, with each contender's milliseconds, and our speed-up over the peer."""
    rows: dict[str, Record] = {}
    for record in records:
        case = {key: value for key, value in record.items() if key not in _MEASURED}
        row = rows.setdefault(repr(case), case)
        if "ms" in record:
            row[record["contender"]] = record["ms"]
    for row in rows.values():
        if "peer" in row and "jaxact" in row:
            row["speed-up"] = row["peer"] / row["jaxact"]
    return list(rows.values())


def summary(records: Sequence[Record]) -> list[Record]:
    """For each function and pass: our speed-up over each contender, as a geometric mean."""
    groups = collections.defaultdict(list)
    for row in by_case(records):
        if "speed-up" in row:
            groups[row["function"], row["direction"]].append(row)
    others = [name for name in dict.fromkeys(r["contender"] for r in records) if name != "jaxact"]
    lines = []
    for (function, direction), rows in groups.items():
        ratios = {
            name: [row[name] / row["jaxact"] for row in rows if name in row] for name in others
        }
        line = {"function": function, "pass": direction, "worst vs peer": min(ratios["peer"])}
        lines.append(
            line | {f"vs {name}": statistics.geometric_mean(r) for name, r in ratios.items() if r}
        )
    return lines
