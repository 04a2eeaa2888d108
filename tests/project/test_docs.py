"""Every code sample in the README, the docs and the docstrings runs, and prints what it says."""

import doctest
import inspect
import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxact

ROOT = pathlib.Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PUBLIC = [
    name for name in jaxact.__all__ if name not in ("Explanation", "Implementation", "TokenMetrics")
]

pytestmark = pytest.mark.usefixtures("lenient")


def run_session(text, name, namespace):
    test = doctest.DocTestParser().get_doctest(text, namespace, name, name, 0)
    with np.printoptions(precision=3, suppress=True):
        failed, attempted = doctest.DocTestRunner().run(test, clear_globs=False)
    namespace.update(test.globs)
    assert attempted
    assert not failed


@pytest.mark.parametrize("name", PUBLIC)
def test_docstring(name):
    assert name == "OnlineSoftmax" or "Returns:" in getattr(jaxact, name).__doc__
    run_session(
        inspect.getdoc(getattr(jaxact, name)), name, {"jax": jax, "jnp": jnp, "jaxact": jaxact}
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page):
    text, namespace = page.read_text(), {}
    for language, code in re.findall(r"```(python|pycon)\n(.*?)```", text, re.DOTALL):
        if language == "pycon":
            run_session(code, page.name, namespace)
        else:
            exec(compile(code, page.name, "exec"), namespace)
    links = re.findall(r"\]\((?!https?:)([^)#]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_reference_lists_everything():
    listed = re.findall(r"::: jaxact\.(\w+)", (ROOT / "docs/reference.md").read_text())
    assert sorted(listed) == sorted(jaxact.__all__)
