"""Results as Markdown tables and JSON."""

import collections
import json
import math
import pathlib
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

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


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error)[:300]}"


def device_name() -> str:
    import jax  # here, because the notebook makes tables in a process that stays off the chip

    return f"{jax.devices()[0].device_kind}, JAX {jax.__version__}"


def save(path: pathlib.Path, records: Sequence[Record]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"device": device_name(), "records": records}, indent=1))


_RIVALS = ("peer", "torch", "torch.compile")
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
            row["over the fastest"] = (
                min(row.get(name, math.inf) for name in _RIVALS) / row["jaxact"]
            )
        if "copy" in row and "jaxact" in row:
            row["in copies"] = row["jaxact"] / row["copy"]
    return list(rows.values())


def by_function(row: Record) -> Record:
    return {"function": row["function"], "pass": row["direction"]}


def summary(
    records: Sequence[Record], group: Callable[[Record], Record | None] = by_function
) -> list[Record]:
    """Our speed-ups, as geometric means and worst cases, for each group that `group` names."""
    groups = collections.defaultdict(list)
    for row in by_case(records):
        if "speed-up" in row and (key := group(row)):
            groups[tuple(key.items())].append(row)
    lines = []
    for names, rows in groups.items():
        line = dict(names) | {"cases": len(rows), "under 1": sum(r["speed-up"] < 1 for r in rows)}
        for column in ("speed-up", "over the fastest"):
            line[column] = statistics.geometric_mean(row[column] for row in rows)
            line[f"worst {column}"] = min(row[column] for row in rows)
        for name in ("torch", "torch.compile", "pallas"):
            if ratios := [row[name] / row["jaxact"] for row in rows if name in row]:
                line[f"over {name}"] = statistics.geometric_mean(ratios)
        if copies := [row["in copies"] for row in rows if "in copies" in row]:
            line["in copies"] = statistics.geometric_mean(copies)
        lines.append(line)
    return lines
