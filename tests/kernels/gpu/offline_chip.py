"""The chip that the tests in this folder compile for."""

import importlib.util
import os

import pytest

CHIP = os.environ.get("JAXACT_TEST_CHIP", "h100")
h100_only = pytest.mark.skipif(CHIP != "h100", reason="the figures are an H100's")
needs_compiler = pytest.mark.skipif(
    not importlib.util.find_spec("jax_cuda13_plugin"), reason="needs the `compile` extra"
)
