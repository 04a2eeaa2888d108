"""The benchmarks run, and refuse to time a wrong result. No test here looks at a time."""

import functools
import json
import os
import re
import sys
import time
import weakref

import jax
import jax.numpy as jnp
import pytest

import jaxact
from jaxact_benchmarks import __main__ as command
from jaxact_benchmarks import (
    cases,
    comparison,
    edge_cases,
    harness,
    programs,
    roughness,
    routes,
    timing,
    whole_programs,
)
from jaxact_benchmarks.functions import FUNCTIONS
from jaxact_benchmarks.notebook import driver, stages, summary
from jaxact_benchmarks.notebook.stages import STAGES, Progress
from jaxact_benchmarks.row_truth import BY_ROWS

pytestmark = pytest.mark.usefixtures("lenient")


@pytest.mark.slow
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
@pytest.mark.one_in(7)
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
@pytest.mark.one_in(4)
def test_whole_programs_agree_with_their_peers(program):
    (record,) = whole_programs.run({"example": program}, seconds=0)
    assert set(record) - {"pallas"} == {"program", "jaxact", "peer", "speed-up"}, record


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


def test_a_wrong_or_broken_step_costs_the_others_nothing():
    steps = {
        "zeros": jnp.zeros_like,
        "broken": functools.partial(jaxact.softmax, implementation="triton"),
        "jaxact": jaxact.softmax,
        "peer": jax.nn.softmax,
    }
    chosen = comparison.Comparison(jax.jit(lambda: jnp.arange(10.0)), steps, 1e-4)
    record = comparison.measure(comparison.prepare(chosen), seconds=0)
    assert set(record) == {"jaxact", "peer", "speed-up", "error"}
    assert re.match("zeros: .*wrong result.*; broken: .*must be one of", record["error"])


@pytest.mark.parametrize(
    ("function", "kernels", "expected"),
    [
        (jaxact.softmax, "interpret_tpu", ["jaxact", "interpret_tpu"]),
        (jaxact.softmax, "pallas", ["jaxact"]),
        (jaxact.hardmax, "interpret_tpu", ["jaxact"]),
        (jaxact.sigmoid, "interpret_tpu", ["jaxact"]),
        (
            functools.partial(jaxact.softmax, implementation="interpret_tpu"),
            "interpret_tpu",
            ["jaxact", "xla"],
        ),
    ],
)
def test_only_routes_that_can_be_taken_and_differ_are_offered(function, kernels, expected):
    with jax.default_device("cpu"), jaxact.use_implementation("auto"):
        assert list(routes.with_alternatives(function, jnp.zeros((8, 100)), kernels)) == expected


def test_queued_calls_hold_few_large_results(monkeypatch):
    alive, counts = weakref.WeakSet(), []

    class Result:
        nbytes = 2**30

    def program(_):
        alive.add(result := Result())
        counts.append(len(alive))
        return result

    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    timing.time_programs({"program": program}, None, seconds=0)
    assert max(counts) == 2


@pytest.mark.parametrize("function", BY_ROWS)
def test_edge_cases_pass_jaxact_and_fail_small_errors_even_on_the_roughest_chip(
    function, monkeypatch
):
    case = cases.Case(function, (len(edge_cases.ROWS), 7), "float32", "backward", masked=True)
    step = case.program(FUNCTIONS[function].ours)
    assert set(edge_cases.check(case, {"jaxact": step})) == {"jaxact"}

    monkeypatch.setattr(roughness, "here", lambda: roughness.of("TPU v5 lite"))
    true = [each.value for each in edge_cases.truth(case, edge_cases.inputs(case))]
    record = edge_cases.check(case, {"off": lambda _: [jnp.float32(1.002 * a) for a in true]})
    assert re.search("wrong value in .*ordinary.*wrong gradient in .*ordinary", record["error"])


def test_edge_cases_name_the_rows_that_are_wrong():
    case = cases.Case("softmax", (len(edge_cases.ROWS), 1001), "float16", "backward", masked=True)
    step = case.program(jaxact.softmax)
    steps = {
        "quiet": lambda inputs: jax.tree.map(jnp.nan_to_num, step(inputs)),
        "zeros": lambda inputs: jax.tree.map(jnp.zeros_like, step(inputs)),
    }
    error = edge_cases.check(case, steps)["error"]
    assert "quiet: wrong value in the rows ['NaN', '+inf'];" in error
    assert "zeros: wrong gradient in the rows ['ordinary'," in error


FAKE_WORKER = """
import os, pathlib, sys, time
from jaxact_benchmarks.notebook import stages
jobs = {"before": dict, "raises": lambda: 1 / 0, "exits": lambda: os._exit(3), "after": dict}
jobs |= {"hangs": lambda: time.sleep(600), "never": dict}
stages.work(jobs, pathlib.Path(sys.argv[3]), float("inf"))
"""


def test_a_stage_outlives_a_crash_and_is_stopped_at_its_deadline(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    monkeypatch.setattr(driver, "WORKER", [sys.executable, "-c", FAKE_WORKER])
    monkeypatch.setattr(
        driver, "RUNTIME", [sys.executable, "-c", """print('{"back end": "tpu"}')"""]
    )
    run = driver.Run("tpu", "full", 0, tmp_path)
    run.deadline = time.time() + 3
    run.stage(list(STAGES)[-1])
    text = run.report()
    assert "Ran 4 of 6. Stopped at the deadline, during: hangs." in text
    assert "Failures: 2." in text
    assert "raises: ZeroDivisionError" in text
    assert "exits: the process ended with 3" in text


def test_no_job_starts_after_the_deadline(tmp_path):
    Progress().save(path := tmp_path / "stage.json")
    progress = stages.work({"late": dict}, path, deadline=0)
    assert "Ran 0 of 1. The rest were out of time." in summary.section("head", progress)


@pytest.mark.parametrize(
    ("check", "timed", "setting"),
    [
        ({"pallas": 0.1}, {"pallas": 0.5}, "pallas"),
        ({"pallas": 0.1}, {"pallas": 0.99}, "auto"),
        ({"pallas": 0.1}, {"error": "refused"}, "auto"),
        ({"pallas": 9.0, "error": "wrong"}, {"pallas": 0.5}, "auto"),
        ({}, {"pallas": 0.5}, "auto"),
    ],
)
def test_the_suggested_setting(check, timed, setting):
    results = {
        "edge cases": Progress(rows=[{"case": "a"} | check]),
        "whole programs": Progress(rows=[{"case": "b", "jaxact": 1.0} | timed]),
    }
    assert summary.suggested_setting(results) == setting
