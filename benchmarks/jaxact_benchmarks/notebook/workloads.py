"""What the notebook times, most important first. At full size, each fits a 16 GB chip."""

from typing import NamedTuple

import jax

from jaxact_benchmarks import cases, programs, tune
from jaxact_benchmarks.cases import Case
from jaxact_benchmarks.functions import FUNCTIONS, HEADLINE
from jaxact_benchmarks.programs import Program


class Head(NamedTuple):
    loss: str
    tokens: int
    features: int
    classes: int

    @property
    def name(self) -> str:
        return f"{self.loss}, {self.tokens} x {self.features} x {self.classes}"


class Workload(NamedTuple):
    programs: dict[str, Program]
    heads: list[Head]
    exp_shape: tuple[int, int]
    calls: list[Case]
    tuned: list[Case]


def _calls(elements: int) -> list[Case]:
    """The headline functions wide and narrow, every other function once, and then more widths."""
    others = cases.grid([name for name in FUNCTIONS if name not in HEADLINE], elements, [32768])
    return [
        *cases.grid(HEADLINE, elements, [131072, 4096]),
        *(case for case in others if (case.dtype, case.direction) == ("bfloat16", "backward")),
        *cases.grid(HEADLINE, elements, [50257, 1024, 32768]),
    ]


def on_accelerator() -> Workload:
    elements = 2**27
    whole = {
        "head step, 2048 x 131072": programs.language_head(2048, 1024, 131072),
        "policy with gradient, 1024 x 151936": programs.policy(1024, 151936, gradients=True),
        "attention with gradients, 4096 keys": programs.attention(8, 4096, 4096, "bfloat16"),
        "sampling, 1024 x 131072": programs.sampling(1024, 131072, min_p=False),
        "distillation step, 1024 x 131072": programs.distillation(1024, 131072),
        "head step, 4096 x 50257, bias": programs.language_head(4096, 768, 50257, bias=True),
        "Flax classifier step, 16384 x 1000": programs.classifier(16384, 1000),
        "attention with gradients, 32768 keys": programs.attention(4, 1024, 32768, "bfloat16"),
        "min-p sampling, 8 x 50257": programs.sampling(8, 50257),
        "router step, 256 experts": programs.router(262144, 256),
        "head step, 1024 x 262144, soft cap": programs.language_head(
            1024, 1024, 262144, soft_cap=30.0
        ),
        "segmentation step, 150 classes on axis 1": programs.segmentation(150, 256),
    }
    heads = [
        Head("cross-entropy", 4096, 1024, 131072),
        Head("cross-entropy", 8192, 768, 50257),
        Head("kl", 2048, 1024, 131072),
        Head("sigmoid", 16384, 768, 16384),
    ]
    tuned = tune.tuning_cases(elements, [131072, 32768, 4096])
    return Workload(whole, heads, (elements // 32768, 32768), _calls(elements), tuned)


def _on_cpu() -> Workload:
    elements = cases.default_elements()
    heads = [Head("cross-entropy", 512, 256, 32768), Head("kl", 512, 256, 32768)]
    return Workload(programs.ON_CPU, heads, (128, 32768), _calls(elements), _tiny().tuned)


def _tiny() -> Workload:
    return Workload(
        {"Flax classifier step, 64 x 10": programs.classifier(64, 10)},
        [Head("cross-entropy", 16, 8, 40)],
        (8, 200),
        cases.grid(["softmax"], 2**10, [200]),
        tune.tuning_cases(2**10, [200])[:1],
    )


def here(size: str) -> Workload:
    if size == "tiny":
        return _tiny()
    return _on_cpu() if jax.default_backend() == "cpu" else on_accelerator()
