"""Imports run one way, down the path of a call."""

import pathlib
import re

ROOT = pathlib.Path(__file__).parents[2]
LAYERS = ["_functions", "_arguments", "_head", "_rows", "_dispatch"]


def imported(folder, pattern):
    sources = [path.read_text() for path in ROOT.glob(f"{folder}/**/*.py")]
    assert sources
    return {name for text in sources for name in re.findall(rf"(?:from|import) {pattern}", text)}


def test_a_layer_imports_only_those_below_it():
    for depth, layer in enumerate(LAYERS):
        assert imported(f"jaxact/{layer}", r"jaxact\.(\w+)") <= set(LAYERS[depth:])


def test_the_kernels_know_nothing_of_the_functions_nor_the_maths_of_a_back_end():
    assert not imported("kernels", r"jaxact\b")
    assert imported("kernels/jaxact_kernels/maths", r"jaxact_kernels\.(\w+)") == {"maths"}
