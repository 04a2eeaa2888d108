"""The benchmarks run, and refuse to time a wrong result. No test here looks at a time."""

import json
import sys

import jax
import pytest

import jaxact
from jaxact_benchmarks import __main__ as command
from jaxact_benchmarks import cases, harness, programs, whole_programs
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
    prepared = harness.prepare(case, {"jaxact": case.program(FUNCTIONS[name].ours)})
    (record,) = harness.measure(prepared, seconds=0)
    assert "error" not in record


@pytest.mark.parametrize(
    "program",
    [
        programs.classifier(64, 10),
        programs.attention(2, 24, 24),
        programs.language_head(16, 8, 40, bias=True, soft_cap=3.0, sharded=True),
        programs.policy(4, 100, gradients=True),
        programs.distillation(4, 100),
        programs.router(32, 8),
        programs.segmentation(3, 8),
        programs.sampling(1, 500),
    ],
)
def test_whole_programs_agree_with_their_peers(program):
    (record,) = whole_programs.run({"example": program}, seconds=0)
    assert set(record) == {"program", "jaxact", "peer", "speed-up"}, record


def test_wrong_and_failing_programs_are_reported_and_the_run_goes_on():
    case = cases.Case("softmax", (2, 10), "bfloat16", "forward")
    contenders = {
        "zeros": lambda inputs: 0 * inputs.x,
        "broken": case.program(jaxact.softmax, implementation="triton"),
        "jaxact": case.program(jaxact.softmax),
    }
    zeros, broken, good = harness.measure(harness.prepare(case, contenders), seconds=0)
    assert "wrong result" in zeros["error"]
    assert "must be one of" in broken["error"]
    assert "error" not in good


@pytest.mark.parametrize(("owner", "name"), [(cases.Case, "inputs"), (harness, "time_programs")])
def test_a_case_that_cannot_be_allocated_or_timed_does_not_end_the_run(
    owner, name, monkeypatch, tmp_path
):
    usual = getattr(owner, name)

    def fail(*_):
        raise RuntimeError("out of memory")

    def inputs(case):
        found = usual(case)
        if case.shape == (2, 10):
            jax.debug.callback(fail, found.x)
        return found

    def time_programs(programs, inputs, *others, **keywords):
        return (fail if inputs.x.shape == (2, 10) else usual)(programs, inputs, *others)

    monkeypatch.setattr(owner, name, inputs if name == "inputs" else time_programs)
    chosen = [cases.Case("softmax", (rows, 10), "float32", "forward") for rows in (2, 3)]
    records = harness.run(chosen, tmp_path / "grid.json", seconds=0)
    outcomes = {(record["shape"], "error" in record) for record in records}
    assert outcomes == {((2, 10), True), ((3, 10), False)}


@pytest.mark.parametrize(("kernel_ms", "setting"), [(0.5, "pallas"), (2.0, "auto"), (None, "auto")])
def test_the_suggested_setting(kernel_ms, setting):
    records = [{"function": "softmax", "contender": "jaxact", "ms": 1.0}]
    records.append(
        {"function": "softmax", "contender": "pallas"}
        | ({"ms": kernel_ms} if kernel_ms else {"error": ""})
    )
    assert harness.best_setting(records) == setting
