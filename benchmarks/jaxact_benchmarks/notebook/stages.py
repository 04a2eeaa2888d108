"""The notebook's stages, most important first, and how one works through its jobs."""

import dataclasses
import json
import pathlib
import time
from collections.abc import Callable
from typing import NamedTuple

from jaxact_benchmarks.report import Record, describe

Jobs = dict[str, Callable[[], Record]]


class Stage(NamedTuple):
    share: float  # of the time; what a stage leaves over goes to those after it
    caption: str


STAGES = {
    "edge cases": Stage(3, "worst error against float64, as a share of the tolerance"),
    "chip's functions": Stage(1, "error in ULP of the chip's own float32 functions"),
    "accuracy": Stage(1.2, "worst error in ULP, in float32"),
    "whole programs": Stage(3, "milliseconds"),
    "head": Stage(1.5, "milliseconds for the loss and its gradients, in bfloat16"),
    "cost of exp": Stage(1, "milliseconds with the highest accuracy; the peer has the default"),
    "single calls": Stage(3, "milliseconds"),
    "block sizes": Stage(1.3, "milliseconds of the kernel with each tuning"),
}


@dataclasses.dataclass
class Progress:
    """Saved at every step, so that a worker that crashes or is stopped loses only one job."""

    jobs: list[str] = dataclasses.field(default_factory=list)
    rows: list[Record] = dataclasses.field(default_factory=list)  # one for each job that ended
    running: str | None = None
    is_stopped: bool = False  # by the deadline, in the middle of what it was doing
    problem: str | None = None  # that belongs to no job

    def save(self, path: pathlib.Path) -> None:
        # Renaming is atomic, so a worker that is stopped leaves no half-written file.
        draft = path.with_suffix(".draft")
        draft.write_text(json.dumps(dataclasses.asdict(self), indent=1))
        draft.replace(path)

    @classmethod
    def load(cls, path: pathlib.Path) -> "Progress":
        return cls(**json.loads(path.read_text()))


def work(chosen: Jobs, path: pathlib.Path, deadline: float) -> Progress:
    """Starts no job after `deadline`, a time of `time.time`."""
    progress = Progress.load(path)
    progress.jobs = list(chosen)
    for name in progress.jobs[len(progress.rows) :]:
        if time.time() > deadline:
            break
        progress.running = name
        progress.save(path)
        try:
            row = chosen[name]()
        except Exception as error:
            row = {"error": describe(error)}
        progress.rows.append({"case": name} | row)
    progress.running = None
    progress.save(path)
    return progress
