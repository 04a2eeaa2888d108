"""The notebook installs the JAX that a runtime needs, and runs on a CPU from a wheel."""

import json
import os
import pathlib
import subprocess
import sys
import types
from unittest import mock

import nbclient
import nbformat
import pytest

from jaxact_benchmarks.notebook.stages import STAGES

NOTEBOOK = pathlib.Path(__file__).with_name("colab.ipynb")
CELLS = {cell.id: cell.source for cell in nbformat.read(NOTEBOOK, 4).cells}
PCI = "sys/bus/pci/devices/0000:00:04.0"


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.delenv("TPU_ACCELERATOR_TYPE", raising=False)


@pytest.fixture
def pip(monkeypatch):
    monkeypatch.delitem(sys.modules, "jax", raising=False)
    with mock.patch("subprocess.run", return_value=mock.Mock(returncode=0)) as run:
        yield run


def install(root, files=None):
    """Runs the first cells on a machine whose file system is `root`."""
    for name, text in (files or {}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    namespace = {}
    exec(CELLS["form"] + "\nsource = 'file:///jaxact'\n" + CELLS["detect"], namespace)
    namespace["accelerator"] = namespace["find_accelerator"](root)
    exec(CELLS["install"], namespace)


def requested_jax(pip):
    (call,) = (each for each in pip.call_args_list if "install" in each.args[0])
    assert "jaxact[benchmarks] @ git+file:///jaxact" in call.args[0]
    return [word.partition("==")[0] for word in call.args[0] if word.startswith("jax[")]


def test_it_is_committed_without_outputs():
    assert not any(cell.get("outputs") for cell in nbformat.read(NOTEBOOK, 4).cells)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"dev/nvidia0": ""}, ["jax[cuda12]"]),
        ({"dev/accel0": ""}, ["jax[tpu]"]),
        ({f"{PCI}/vendor": "0x1ae0\n", f"{PCI}/device": "0x0063\n"}, ["jax[tpu]"]),
        ({f"{PCI}/vendor": "0x1ae0\n", f"{PCI}/device": "0x0042\n"}, []),  # a network controller
        ({}, []),
    ],
)
def test_the_matching_jax_is_installed_together_with_jaxact(files, expected, pip, tmp_path):
    install(tmp_path, files)
    assert requested_jax(pip) == expected


def test_a_tpu_is_found_by_its_variable_too(pip, tmp_path, monkeypatch):
    monkeypatch.setenv("TPU_ACCELERATOR_TYPE", "v5e-1")
    install(tmp_path)
    assert requested_jax(pip) == ["jax[tpu]"]


def test_it_stops_if_jax_is_already_imported(pip, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", types.SimpleNamespace(__version__="0.7.2"))
    with pytest.raises(RuntimeError, match=r"JAX 0\.7\.2 is already imported.*Restart"):
        install(tmp_path)
    pip.assert_not_called()


def test_it_stops_if_pip_fails(pip, tmp_path):
    pip.return_value = mock.Mock(returncode=1, stderr="No matching distribution found for libtpu")
    with pytest.raises(RuntimeError, match="found for libtpu"):
        install(tmp_path, {"dev/accel0": ""})


def test_it_stops_if_jax_misses_the_accelerator(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    with pytest.raises(RuntimeError, match="has a GPU, but JAX runs on the CPU"):
        exec(CELLS["start"], {"accelerator": "gpu", "size": "tiny", "deadline": 0})


def test_it_runs(tmp_path, monkeypatch):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path, NOTEBOOK.parent.parent], check=True)
    (wheel,) = tmp_path.glob("jaxact-*.whl")
    monkeypatch.delenv("PYTHONPATH", raising=False)

    notebook = nbformat.read(NOTEBOOK, 4)
    cells = {cell.id: cell for cell in notebook.cells}
    cells["form"].source += f"\nsource, size = {str(wheel)!r}, 'tiny'"
    cells["detect"].source += "\naccelerator = 'cpu'"  # also on a machine that has a GPU
    nbclient.NotebookClient(
        notebook, timeout=600, resources={"metadata": {"path": tmp_path}}
    ).execute()

    stages = [json.loads(path.read_text()) for path in tmp_path.glob("results/*.json")]
    assert len(stages) == len(STAGES)
    assert all(len(stage["rows"]) == len(stage["jobs"]) > 0 for stage in stages)
    report = "".join(output.text for output in cells["report"].outputs)
    assert "Failures: 0. Suggested: JAXACT_IMPLEMENTATION=auto" in report
    assert any("image/png" in output.data for output in cells["calls"].outputs)
