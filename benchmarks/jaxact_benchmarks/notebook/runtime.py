"""Prints, as JSON, the back end that JAX starts on and the versions that a bug report needs."""

import importlib.metadata
import json
import platform
import re

import jax

from jaxact_benchmarks import routes

_PACKAGES = r"jax.*|libtpu.*|nvidia.cuda.nvcc.*|flax|optax|numpy|llvmlite"


def _commit() -> str | None:
    """pip records it for a package that came from a git URL."""
    for found in importlib.metadata.distributions(name="jaxact"):
        origin = json.loads(found.read_text("direct_url.json") or "{}")
        return origin.get("vcs_info", {}).get("commit_id")
    return None


def describe() -> dict[str, str]:
    installed = importlib.metadata.distributions()
    versions = {f"{p.name} {p.version}" for p in installed if re.fullmatch(_PACKAGES, p.name or "")}
    facts = {
        "back end": jax.default_backend(),
        "device": f"{jax.device_count()} x {jax.devices()[0].device_kind}, of which one is used",
        "Pallas kernels": routes.kernel_obstacle() or "available",
        "Python": platform.python_version(),
        "packages": ", ".join(sorted(versions)),
    }
    return facts | ({"commit": commit} if (commit := _commit()) else {})


if __name__ == "__main__":
    print(json.dumps(describe()))
