"""A run's results as Markdown, for the notebook's cells and for a bug report or a pull request."""

import statistics
from collections.abc import Mapping, Sequence

from jaxact_benchmarks.notebook.stages import STAGES, Progress
from jaxact_benchmarks.report import Record, table

_TIMED = ("whole programs", "head", "single calls")
_NOISE = 1.02
_MOST_FAILURES = 20  # so that the report fits in a comment


def _coverage(progress: Progress) -> str:
    if not progress.jobs and not (progress.is_stopped or progress.problem):
        return "Nothing to run on this chip."
    text = f"Ran {len(progress.rows)} of {len(progress.jobs)}." if progress.jobs else "Ran nothing."
    if progress.is_stopped:
        return f"{text} Stopped at the deadline" + (
            f", during: {progress.running}." if progress.running else "."
        )
    is_short = len(progress.rows) < len(progress.jobs) and not progress.problem
    return text + " The rest were out of time." * is_short


def _failures(progress: Progress) -> list[str]:
    found = [f"{row['case']}: {row['error']}" for row in progress.rows if "error" in row]
    return [" ".join(each.split()) for each in filter(None, [*found, progress.problem])]


def _section(name: str, progress: Progress) -> str:
    heading = f"**{name.capitalize()}**: {STAGES[name].caption}. {_coverage(progress)}"
    rows = [
        {key: "FAILED" if key == "error" else row[key] for key in row if key != "records"}
        for row in progress.rows
    ]
    return f"{heading}\n\n{table(rows)}" if rows else heading


def _listed(failures: Sequence[str]) -> str:
    lines = [*failures[:_MOST_FAILURES]]
    if len(failures) > _MOST_FAILURES:
        lines.append(f"and {len(failures) - _MOST_FAILURES} more, which are in the JSON files")
    return "\n".join(["```text", *lines, "```"]) if lines else ""


def section(name: str, progress: Progress) -> str:
    return f"{_section(name, progress)}\n\n{_listed(_failures(progress))}"


def _ratio(rows: Sequence[Record], slower: str, faster: str) -> float | None:
    ratios = [row[slower] / row[faster] for row in rows if slower in row and faster in row]
    return statistics.geometric_mean(ratios) if ratios else None


def _speed_ups(results: Mapping[str, Progress]) -> list[Record]:
    ratios = {
        "default over peer": ("peer", "jaxact"),
        "pallas over default": ("jaxact", "pallas"),
        "xla over default": ("jaxact", "xla"),
        "default exp over highest": ("highest", "peer"),
    }
    return [
        {"speed-up, geometric mean": name} | found
        for name, progress in results.items()
        if name in (*_TIMED, "cost of exp")
        and (found := {t: r for t, pair in ratios.items() if (r := _ratio(progress.rows, *pair))})
    ]


def suggested_setting(results: Mapping[str, Progress]) -> str:
    """The value of JAXACT_IMPLEMENTATION. Whole programs decide, since users run those."""
    checks, whole = (results.get(name, Progress()) for name in ("edge cases", "whole programs"))
    are_checked = any("pallas" in row for row in checks.rows)
    have_failed = any(_failures(results[n]) for n in ("edge cases", *_TIMED) if n in results)
    are_faster = (_ratio(whole.rows, "jaxact", "pallas") or 0) > _NOISE
    return "pallas" if are_checked and are_faster and not have_failed else "auto"


def report(runtime: Mapping[str, str], results: Mapping[str, Progress]) -> str:
    failures = [f"{name}: {each}" for name in results for each in _failures(results[name])]
    speed_ups = _speed_ups(results)
    parts = [
        "### jaxact's notebook",
        "\n".join(f"- {key}: {value}" for key, value in runtime.items()),
        f"Failures: {len(failures)}. Suggested: JAXACT_IMPLEMENTATION={suggested_setting(results)}",
        _listed(failures),
        "\n".join(f"- {name}: {_coverage(progress)}" for name, progress in results.items()),
        table(speed_ups) if speed_ups else "",
        '"jaxact" is the default route, and "peer" is jax.nn or optax.',
        *(_section(name, progress) for name, progress in results.items()),
    ]
    return "\n\n".join(filter(None, parts))
