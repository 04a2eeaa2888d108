"""Runs each stage in a process of its own, inside the time that is left.

Only a process can be stopped in the middle of a compilation or a hung kernel, and a compiler that
aborts takes its process with it. This one never imports JAX, so the chip is free for the workers.
"""

import json
import os
import pathlib
import subprocess
import sys
import time

from jaxact_benchmarks.notebook import summary
from jaxact_benchmarks.notebook.stages import STAGES, Progress

_START_SECONDS = 120
_LAST_JOB_SECONDS = 15  # a worker starts no job this close to being stopped
_LOG_CHARACTERS = 600
WORKER = [sys.executable, "-m", "jaxact_benchmarks.notebook.worker"]
RUNTIME = [sys.executable, "-m", "jaxact_benchmarks.notebook.runtime"]


def _run(command: list[str], seconds: float) -> subprocess.CompletedProcess[str]:
    # The stages compare the default route with the others, so nothing may replace it.
    variables = os.environ | {"JAXACT_IMPLEMENTATION": "auto"}
    if (platforms := variables.get("JAX_PLATFORMS")) and "cpu" not in platforms:
        variables["JAX_PLATFORMS"] += ",cpu"  # for the float64 references
    return subprocess.run(
        command, env=variables, timeout=seconds, capture_output=True, text=True, errors="replace"
    )


def _runtime(accelerator: str) -> dict[str, str]:
    """What JAX starts on, or an error unless that is `accelerator`."""
    done = _run(RUNTIME, _START_SECONDS)
    facts = {} if done.returncode else json.loads(done.stdout.splitlines()[-1])
    if facts.get("back end") == accelerator:
        return facts
    outcome = f"runs on the {facts['back end'].upper()}" if facts else "does not start"
    raise RuntimeError(
        f"This runtime has a {accelerator.upper()}, but JAX {outcome}, so nothing was measured. "
        "Choose Runtime > Disconnect and delete runtime, and run all again. If that does not help, "
        f"report this message.\nJAX_PLATFORMS={os.environ.get('JAX_PLATFORMS', '')}\n"
        f"{facts.get('packages', '')}\n{done.stderr[-4 * _LOG_CHARACTERS :]}"
    )


class Run:
    """One run of the notebook on "tpu", "gpu" or "cpu". `deadline` is a time of `time.time`."""

    def __init__(
        self, accelerator: str, size: str, deadline: float, folder: str | pathlib.Path = "results"
    ) -> None:
        self.size, self.deadline, self.folder = size, deadline, pathlib.Path(folder).resolve()
        self.runtime = _runtime(accelerator) | {"size": size}
        self.results: dict[str, Progress] = {}
        self.folder.mkdir(parents=True, exist_ok=True)

    def path(self, stage: str, suffix: str = ".json") -> pathlib.Path:
        return self.folder / (stage.replace("'", "").replace(" ", "_") + suffix)

    def stage(self, name: str) -> str:
        """Runs the stage, and returns its results as Markdown."""
        shares = [stage.share for stage in STAGES.values()][list(STAGES).index(name) :]
        seconds = (self.deadline - time.time()) * shares[0] / sum(shares)
        self.results[name] = self._work(name, seconds)
        return summary.section(name, self.results[name])

    def _work(self, name: str, seconds: float) -> Progress:
        stop, path, progress = time.time() + seconds, self.path(name), Progress()
        last_start = stop - min(_LAST_JOB_SECONDS, seconds / 4)
        self.path(name, ".png").unlink(missing_ok=True)
        progress.save(path)
        while True:
            try:
                command = [*WORKER, name, self.size, str(path), str(last_start)]
                done = _run(command, stop - time.time())
            except subprocess.TimeoutExpired:
                progress = Progress.load(path)
                progress.is_stopped = True
                break
            progress = Progress.load(path)
            if not done.returncode:
                break
            crash = f"the process ended with {done.returncode}: {done.stderr[-_LOG_CHARACTERS:]}"
            if progress.running is None:
                progress.problem = crash
                break
            # A new worker goes on after the job that crashed.
            progress.rows.append({"case": progress.running, "error": crash})
            progress.running = None
            progress.save(path)
        progress.save(path)
        return progress

    def report(self) -> str:
        """Everything, as one block of Markdown. It is saved as report.md too."""
        text = summary.report(self.runtime, self.results)
        (self.folder / "report.md").write_text(text)
        return text
