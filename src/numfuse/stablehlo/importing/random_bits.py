"""The rule for `rng_bit_generator`, which gives the bits that XLA gives on the CPU.

Both generators are from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011).
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from numfuse.ir import dims
from numfuse.ir.dims import Shape
from numfuse.ir.graph import Value
from numfuse.ops import build
from numfuse.ops.build import add, apply, cast
from numfuse.ops.elementwise import Bitcast
from numfuse.ops.tools import row
from numfuse.ops.views import Window
from numfuse.stablehlo.importing.elementwise import integers
from numfuse.stablehlo.importing.translation import OpContext, rule

_WORD, _DOUBLE = np.dtype(np.uint32), np.dtype(np.uint64)
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))


def _halves(value: Value) -> list[Value]:
    return [cast(value, _WORD), cast(apply("right_shift", value, 32), _WORD)]


def _joined(low: Value, high: Value) -> Value:
    return apply("bitwise_or", cast(low, _DOUBLE), apply("left_shift", cast(high, _DOUBLE), 32))


def _xor(a: Value, b: Value | int) -> Value:
    return apply("bitwise_xor", a, b)


def _threefry(key: Sequence[Value], counter: Sequence[Value]) -> list[Value]:
    keys = [*key, _xor(_xor(*key), 0x1BD11BDA)]
    x, y = map(add, counter, key)
    for group in range(1, 6):
        for distance in _ROTATIONS[(group - 1) % 2]:
            x, ends = (
                add(x, y),
                (apply("left_shift", y, distance), apply("right_shift", y, 32 - distance)),
            )
            y = _xor(apply("bitwise_or", *ends), x)
        x, y = add(x, keys[group % 3]), add(y, add(keys[(group + 1) % 3], group))
    return [x, y]


def _philox(key: Sequence[Value], x: Sequence[Value]) -> Sequence[Value]:
    for _ in range(10):
        first = _halves(build.multiply(cast(x[0], _DOUBLE), 0xD2511F53))
        second = _halves(build.multiply(cast(x[2], _DOUBLE), 0xCD9E8D57))
        x = [
            _xor(_xor(second[1], x[1]), key[0]),
            second[0],
            _xor(_xor(first[1], x[3]), key[1]),
            first[0],
        ]
        key = [add(key[0], 0x9E3779B9), add(key[1], 0xBB67AE85)]
    return x


def _counters(start: Value, shape: Shape) -> Value:
    return add(cast(build.reshape(build.iota((dims.product(shape),), 0), shape), _DOUBLE), start)


def _interleaved(parts: Sequence[Value], axis: int) -> Value:
    shape = parts[0].shape
    before, after = shape[: axis + 1], shape[axis + 1 :]
    stacked = build.concatenate([build.reshape(x, (*before, 1, *after)) for x in parts], axis + 1)
    return build.reshape(stacked, (*shape[:axis], len(parts) * shape[axis], *after))


def _threefry_bits(state: list[Value], shape: Shape, is_wide: bool) -> tuple[list[Value], Value]:
    axis, part = 0, shape
    if not is_wide:  # Each counter gives two neighbours along the first even axis, or the longest.
        even = (at for at, size in enumerate(shape) if size == 2 * dims.floordiv(size, 2))
        axis = next(even, int(np.argmax(np.array(shape))))
        part = (*shape[:axis], dims.floordiv(shape[axis] + 1, 2), *shape[axis + 1 :])
    words = _threefry(_halves(state[0]), _halves(_counters(state[1], part)))
    bits = _joined(*words) if is_wide else _interleaved(words, axis)
    following = [state[0], add(state[1], dims.product(part)), *state[2:]]
    return following, build.view(bits, Window.box(shape, [0] * len(shape)))


def _philox_bits(state: list[Value], shape: Shape, is_wide: bool) -> tuple[list[Value], Value]:
    size, each = dims.product(shape), 2 if is_wide else 4
    count = dims.floordiv(size + each - 1, each)
    low, high = state[1], state[2] if state[2:] else state[0]

    def carried(moved: Value) -> list[Value]:
        return [moved, add(cast(apply("less", moved, low), _DOUBLE), high)]

    counter = [word for half in carried(_counters(low, (count,))) for word in _halves(half)]
    words = _philox(_halves(state[0]), counter)
    bits = _interleaved([_joined(*words[:2]), _joined(*words[2:])] if is_wide else words, 0)
    following = [state[0], *carried(add(low, count))][: len(state)]
    return following, build.reshape(build.slice_axis(bits, 0, 0, size), shape)


@rule("rng_bit_generator")
def _random_bits(site: OpContext, state: Value) -> list[Value]:
    type = site.operation.types[1]
    shape = tuple(size for size in type.shape if size is not None)
    if state.dtype != _DOUBLE or state.shape not in ((2,), (3,)) or shape != type.shape:
        raise site.unsupported(f"for a state of {state.type} and a result of {type}")
    generate = _threefry_bits if site["rng_algorithm"] == "THREE_FRY" else _philox_bits
    words = [row(state, at) for at in range(2 if state.shape == (2,) else 3)]
    following, bits = generate(words, shape or (1,), type.dtype.itemsize == 8)
    bits = build.reshape(cast(bits, integers("u", type.dtype)), shape)
    state = build.concatenate([build.reshape(word, (1,)) for word in following], 0)
    return [state, bits if bits.dtype == type.dtype else Bitcast(type.dtype)(bits)]
