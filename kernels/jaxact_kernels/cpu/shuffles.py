"""Transposes in registers: between rows that lie one after another, and a lane for each row."""

from collections.abc import Callable, Sequence

from jaxact_kernels.cpu.builder import Builder, Value

_BLOCK_LANES = 4  # x86 shuffles cheaply within 128 bits, or moves such blocks whole


def to_columns(builder: Builder, vectors: Sequence[Value]) -> list[Value]:
    """One vector for each column, from as many vectors that hold whole rows end to end."""
    width, lanes = len(vectors), vectors[0].type.count
    if width == 1:
        return list(vectors)
    if width % 2 == 0:
        pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
        even, odd = (
            to_columns(builder, [builder.shuffle(*p, range(first, 2 * lanes, 2)) for p in pairs])
            for first in (0, 1)
        )
        return [column for pair in zip(even, odd, strict=True) for column in pair]
    # With an odd width, a column's elements all lie in different lanes. Rotating each lane's
    # values among the vectors gathers them in one vector, and a last shuffle puts them in order.
    gathered = _rotated(builder, vectors, _rotations(width, lanes))
    return [
        builder.shuffle(vector, vector, _lanes_of(column, width, lanes))
        for column in range(width)
        for vector in [gathered[column * pow(lanes, -1, width) % width]]
    ]


def to_rows(builder: Builder, columns: Sequence[Value]) -> list[Value]:
    """The inverse of `to_columns`."""
    width, lanes = len(columns), columns[0].type.count
    if width == 1:
        return list(columns)
    if width % 2 == 0:
        zipped = [lane + side for lane in range(lanes) for side in (0, lanes)]
        halves = to_rows(builder, columns[::2]), to_rows(builder, columns[1::2])
        return [
            builder.shuffle(*pair, picks)
            for pair in zip(*halves, strict=True)
            for picks in (zipped[:lanes], zipped[lanes:])
        ]
    gathered = []
    for place in range(width):
        column = place * lanes % width
        picks = map(_lanes_of(column, width, lanes).index, range(lanes))
        gathered.append(builder.shuffle(columns[column], columns[column], list(picks)))
    return _rotated(builder, gathered, [-turn % width for turn in _rotations(width, lanes)])


def _lanes_of(column: int, width: int, lanes: int) -> list[int]:
    """The lane in which each row has its element of `column`."""
    return [(row * width + column) % lanes for row in range(lanes)]


def _rotations(width: int, lanes: int) -> list[int]:
    """For each lane, the vector in which it holds column 0."""
    return [-lane * pow(lanes, -1, width) % width for lane in range(lanes)]


def _rotated(builder: Builder, vectors: Sequence[Value], turns: Sequence[int]) -> list[Value]:
    """In each lane, vector `i` gets the value of vector `i + turn`: one blend for each bit."""
    count, lanes = len(vectors), len(turns)
    for bit in range(max(turns).bit_length()):
        picks = [lane + lanes * (turn >> bit & 1) for lane, turn in enumerate(turns)]
        vectors = [
            builder.shuffle(vector, vectors[(i + 2**bit) % count], picks)
            for i, vector in enumerate(vectors)
        ]
    return list(vectors)


def reduce_each(
    builder: Builder, vectors: Sequence[Value], combine: Callable[[Value, Value], Value]
) -> Value:
    """A vector whose lane `i` combines all lanes of `vectors[i]`. The vectors share the work."""
    # Each round merges two vectors into one, in which each row has half as many lanes.
    owners = [[row] * vectors[0].type.count for row in range(len(vectors))]
    while len(owners) > 1 or len(set(owners[0])) < len(owners[0]):
        alone = len(owners) == 1
        merged, merged_owners = [], []
        for first in range(0, len(owners), 2):
            both = owners[first] + ([] if alone else owners[first + 1])
            left, right = _pairs(both, len(owners[first]))
            sources = vectors[first], vectors[first + (not alone)]
            merged.append(
                combine(builder.shuffle(*sources, left), builder.shuffle(*sources, right))
            )
            merged_owners.append([both[lane] for lane in left])
        vectors, owners = merged, merged_owners
    return builder.shuffle(
        vectors[0], vectors[0], sorted(range(len(owners[0])), key=owners[0].__getitem__)
    )


def _pairs(owners: list[int], lanes: int) -> tuple[list[int], list[int]]:
    """Lanes to combine, two by two from the same row: within blocks first, then between them."""
    if owners[0] == owners[1]:
        left = sorted(range(0, len(owners), 2), key=lambda lane: lane % lanes // _BLOCK_LANES)
        return left, [lane + 1 for lane in left]
    distance = owners.index(owners[0], 1)
    left = [lane for lane in range(len(owners)) if lane // distance % 2 == 0]
    return left, [lane + distance for lane in left]
