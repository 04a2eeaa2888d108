"""The instructions of an optimised XLA program, from its text."""

import math
import re
from typing import NamedTuple


class Result(NamedTuple):
    elements: int
    bytes: int


class Instruction(NamedTuple):
    name: str
    opcode: str
    results: list[Result]
    operands: list[str]
    attributes: str

    @property
    def called(self) -> str | None:
        """The name of the computation that a fusion runs."""
        match = re.search(r"calls=%?([\w.-]+)", self.attributes)
        return match[1] if match else None


_HEADER = re.compile(r"(ENTRY )?%?([\w.-]+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.-]+) = (.*?) ([a-z][\w-]*)\(([^)]*)\)(.*)")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+))\w*\[([\d,]*)\]")


def computations(text: str) -> dict[str, list[Instruction]]:
    """Each computation by its name; the main one as "ENTRY"."""
    found: dict[str, list[Instruction]] = {}
    current: list[Instruction] = []
    for line in text.splitlines():
        if header := _HEADER.match(line):
            current = found["ENTRY" if header[1] else header[2]] = []
        elif parts := _INSTRUCTION.match(line):
            name, types, opcode, operands, attributes = parts.groups()
            results = [_result(*array) for array in _ARRAY.findall(types)]
            current.append(
                Instruction(name, opcode, results, re.findall(r"%([\w.-]+)", operands), attributes)
            )
    return found


def _result(bits: str, sizes: str) -> Result:
    elements = math.prod(int(size) for size in sizes.split(",") if size)
    return Result(elements, elements * int(bits or 8) // 8)
