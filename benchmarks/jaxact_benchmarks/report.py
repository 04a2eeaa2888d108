"""Results as Markdown tables and JSON."""

import json
import pathlib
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
    return str(value)


def device_name() -> str:
    return f"{jax.devices()[0].device_kind}, JAX {jax.__version__}"


def save(path: pathlib.Path, records: Sequence[Record]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"device": device_name(), "records": records}, indent=1))
