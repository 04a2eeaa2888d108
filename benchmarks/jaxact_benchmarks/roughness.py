"""How rough a chip's own float32 functions are, which decides what a check can ask of it."""

from typing import NamedTuple

import jax

ULP = 2.0**-23


class Roughness(NamedTuple):
    """Worst errors in ULP."""

    exp: float
    log: float
    reciprocal: float


# The TPUs' figures are from the accuracy page of JAX's documentation.
_ROUGHEST_TPU = Roughness(116, 4034, 198)
_FINER_TPUS = {
    "TPU v5": Roughness(110, 63, 40),
    "TPU v5p": Roughness(110, 63, 40),
    "TPU v6 lite": Roughness(65, 3, 1.5),
    "TPU v6e": Roughness(65, 3, 1.5),
    "TPU7x": Roughness(65, 3, 1.5),
}
_CPU_OR_GPU = Roughness(2, 2, 2)


def of(device_kind: str) -> Roughness:
    if device_kind.startswith("TPU"):
        return _FINER_TPUS.get(device_kind, _ROUGHEST_TPU)
    return _CPU_OR_GPU


def here() -> Roughness:
    return of(jax.devices()[0].device_kind)


def peer_error() -> float:
    """What the chip's logarithm may add to a peer's relative error.

    A peer takes the exponential of a log-probability, which multiplies that error by its size.
    """
    return 8 * here().log * ULP
