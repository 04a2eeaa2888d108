"""The benchmarks run, and refuse to time a wrong result. No test here looks at a time."""

import json
import sys

import pytest

import jaxact
from jaxact_benchmarks import __main__ as command
from jaxact_benchmarks import cases, harness, programs
from jaxact_benchmarks.functions import FUNCTIONS

pytestmark = pytest.mark.usefixtures("lenient")


def test_the_command_writes_a_table_json_and_a_plot(tmp_path, monkeypatch, capsys):
    arguments = ["--functions", "softmax", "--widths", "10", "--elements", "100", "--torch", "no"]
    monkeypatch.setattr(sys, "argv", ["benchmarks", *arguments, "--output", str(tmp_path)])
    command.main()
    records = json.loads((tmp_path / "grid.json").read_text())["records"]
    assert {"jaxact", "peer", "copy"} <= {
        record["contender"] for record in records if "ms" in record
    }
    assert (tmp_path / "grid.png").read_bytes().startswith(b"\x89PNG")
    assert "| softmax " in capsys.readouterr().out


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_function_agrees_with_its_peer(name):
    case = cases.Case(
        name, (2, 3, 40), "float32", "forward" if name == "hardmax" else "backward", masked=True
    )
    (record,) = harness.measure(case, {"jaxact": case.program(FUNCTIONS[name].ours)}, seconds=0)
    assert "error" not in record


@pytest.mark.parametrize(
    "program",
    [
        programs.classifier(64, 10),
        programs.attention(2, 24),
        programs.segmentation(3, 8),
        programs.sampling(1, 500),
    ],
)
def test_whole_programs_agree_with_their_peers(program):
    assert set(programs.measure(program, seconds=0)) == {"jaxact", "peer", "speed-up"}


def test_wrong_and_failing_programs_are_reported_and_the_run_goes_on():
    case = cases.Case("softmax", (2, 10), "bfloat16", "forward")
    contenders = {
        "zeros": lambda inputs: 0 * inputs.x,
        "broken": case.program(jaxact.softmax, implementation="triton"),
        "jaxact": case.program(jaxact.softmax),
    }
    zeros, broken, good = harness.measure(case, contenders, seconds=0)
    assert "wrong result" in zeros["error"]
    assert "must be one of" in broken["error"]
    assert "error" not in good


@pytest.mark.parametrize(("kernel_ms", "setting"), [(0.5, "pallas"), (2.0, "auto"), (None, "auto")])
def test_the_suggested_setting(kernel_ms, setting):
    records = [{"function": "softmax", "contender": name, "ms": 1.0} for name in ("jaxact", "xla")]
    records.append(
        {"function": "softmax", "contender": "pallas"}
        | ({"ms": kernel_ms} if kernel_ms else {"error": ""})
    )
    assert harness.best_setting(records) == setting
