"""The process that holds the chip, and runs the jobs of one stage that are still to do."""

import argparse
import pathlib

from jaxact_benchmarks import plot
from jaxact_benchmarks.functions import HEADLINE
from jaxact_benchmarks.notebook import jobs
from jaxact_benchmarks.notebook.stages import STAGES, work


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=STAGES)
    parser.add_argument("size")
    parser.add_argument("path", type=pathlib.Path)
    parser.add_argument("deadline", type=float)
    arguments = parser.parse_args()
    progress = work(jobs.of(arguments.stage, arguments.size), arguments.path, arguments.deadline)
    if arguments.stage == "single calls":
        records = [each for row in progress.rows for each in row.get("records", [])]
        # The other functions have one width each, which makes no curve.
        if drawn := [each for each in records if "ms" in each and each["function"] in HEADLINE]:
            plot.bandwidth(drawn).savefig(arguments.path.with_suffix(".png"), dpi=80)


if __name__ == "__main__":
    main()
