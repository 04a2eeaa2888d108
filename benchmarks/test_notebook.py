"""The notebook runs on a CPU at small sizes, from a wheel, outside the checkout."""

import json
import pathlib
import subprocess
import sys

import nbclient
import nbformat

NOTEBOOK = pathlib.Path(__file__).with_name("colab.ipynb")


def test_it_is_committed_without_outputs():
    assert not any(cell.get("outputs") for cell in nbformat.read(NOTEBOOK, 4).cells)


def test_it_runs(tmp_path, monkeypatch):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path, NOTEBOOK.parent.parent], check=True)
    (wheel,) = tmp_path.glob("jaxact-*.whl")
    monkeypatch.delenv("PYTHONPATH", raising=False)

    notebook = nbformat.read(NOTEBOOK, 4)
    form = next(cell for cell in notebook.cells if "@param" in cell.source)
    form.source += f"\nsource, size = {str(wheel)!r}, 'tiny'"
    nbclient.NotebookClient(
        notebook, timeout=600, resources={"metadata": {"path": tmp_path}}
    ).execute()

    for name in ("grid", "tuning"):
        records = json.loads((tmp_path / f"results/{name}.json").read_text())["records"]
        assert records
        assert all("ms" in record for record in records)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("JAXACT_IMPLEMENTATION=auto" in output.get("text", "") for output in outputs)
    assert any("image/png" in output.get("data", {}) for output in outputs)
