"""Random straight-line programs over arrays of any dtype, shape and layout.

Each statement is run as it is made. Only small whole numbers, NaN and infinities become operands,
so every order of summation gives the same result, and results can be compared exactly.
"""

import math
import random
import warnings

import numpy as np
from harness import duplicate
from properties.cases import Case

LARGEST_OPERAND = 12
MOST_ELEMENTS = 100_000  # So many products of two operands still add up exactly in float32.
SIZES = [0, 1, 1, 2, 3, 3, 4, 5, 7, 8, 16, 17, 33, 64, 70, 129, 300]
DTYPES = "float32 float32 float32 float64 float64 float64 int64 int64 int32 int16 int8 uint8 bool"

ELEMENTWISE = """
    {a} + {b} ; {a} - {b} ; {a} * {b} ; -{a} ; {a} * {number} ; {number} - {a} ; {a} * {a} + {b}
    np.square({a}) ; {a} == {b} ; {a} != {number} ; np.where({a} != 0, {b}, {c}) ; np.isnan({a})
    np.where({a} == {b}, {a}, {number}) ; np.logical_and({a}, {b}) ; np.logical_not({a})
    np.isfinite({a}) ; {a}.astype({wider}) ; {a}.copy() ; np.conj({a}) ; {a}.real
"""
ORDERED = """
    {a} < {b} ; {a} >= {number} ; np.maximum({a}, {b}) ; np.minimum({a}, {number}) ; abs({a})
    np.sign({a}) ; {a} // 2 ; {a} % 3 ; np.floor({a} / 2) ; np.clip({a}, 0, 2) ; {a} ** 2
    {a} & {b} ; {a} | {b} ; {a} ^ {b} ; ~{a} ; {a} >> 1 ; np.fmax({a}, {b}) ; {a} / 4
    np.rint(3 * np.sin({a} * np.float32(1))) ; np.rint(np.sqrt(abs({a}) * np.float32(2)))
    {a}.max({axes}) ; {a}.min({axes}) ; {a}.argmax({axis}) ; {a}.argmin({axis}) ; {a}.argmax()
    {a} - {a}.max({axis}, keepdims=True) ; np.sign({a}).prod({axes}) ; {a}.mean({axes})
    np.maximum.accumulate({a}, {axis}) ; np.sort({a}, {axis})
"""
REDUCTIONS = """
    {a}.sum({axes}) ; {a}.sum({axes}) ; ({a} * {b}).sum({axis}) ; {a}.any({axes}) ; {a}.all({axes})
    {a} + {a}.sum({axis}, keepdims=True) ; np.cumsum({a}, {axis}) ; {a} @ {b} ; {a} @ {b}
    {a} @ {b}.T ; {a}.T @ {b} ; np.dot({a}, {b}) ; {a} @ {b} + {c} ; {a} @ np.swapaxes({b}, -1, -2)
"""
SHAPES = """
    {a}.T ; {a}.transpose({order}) ; {a}.reshape({shape}) ; {a}.reshape({shape}) ; {a}.ravel()
    np.expand_dims({a}, {axis}) ; np.squeeze({a}) ; np.flip({a}, {axis}) ; {a}.flatten()
    np.concatenate([{a}, {b}], {axis}) ; np.concatenate([{a}, {b}, {a}], {axis})
    np.stack([{a}, {b}], {axis}) ; np.array_split({a}, 2, {axis})[1] ; np.roll({a}, 2, {axis})
    np.broadcast_to({a}, (3, *{a}.shape)) ; np.zeros_like({a}) ; np.full({a}.shape, {number})
    np.arange({a}.shape[{axis}]) ; np.repeat({a}, 2, {axis}) ; np.tile({a}, 2) ; np.tril({a})
    np.diagonal({a}) ; np.roll({a}, -1, {axis})[{basic}] * 2 ; np.stack([{a}, {a} * 2], -1)
    np.roll(np.roll({a}, 3, 0), -1, -1) + np.roll({a}, 1, {axis}) ; np.pad({a}, 1)[{basic}] * 2
"""
INDEXING = """
    {a}[{basic}] ; {a}[{basic}] ; {a}[{basic}] ; {a}[{fancy}] ; {a}[{fancy}] ; {a}[{a} != 1]
    {a}[{b} != 0] ; {a}[{a} != 0].sum() ; {a}[..., {b} == 1] ; np.nonzero({a})[-1] ; {a}[{b}]
"""
WRITES = """
    {a}[{basic}] = {number} ; {a}[{basic}] = {castable} ; {a}[{basic}] += {castable}
    {a}[{basic}] = {a}[{basic}] ; {a} += {castable} ; {a} -= {a}[::-1] ; {a}[1:] = {a}[:-1]
    {a}[..., :-1] += {a}[..., 1:] ; {a}[{fancy}] = {castable} ; {a}[{fancy}] += {number}
    {a}[{a} == 1] = {number} ; {a}[{a} != 0] = {a}[{a} != 0] * 2 ; {a}[...] = {a}.T
    np.add({b}, {castable}, out={a}) ; {a}[{b} != 0] = {castable}
"""


def templates(text):
    return [item.strip() for line in text.strip().splitlines() for item in line.split(";")]


def is_whole(value):
    parts = np.stack([np.real(value), np.imag(value)]).astype(float)
    return bool((parts == np.rint(parts))[np.isfinite(parts)].all())


def is_operand(value):
    is_small = (abs(np.asarray(value, complex))[np.isfinite(value)] <= LARGEST_OPERAND).all()
    return is_small and is_whole(value) and np.asarray(value).dtype != np.float16


def laid_out(values, choose):
    """The same values, in some layout."""
    kind = choose.choice(["C", "C", "C", "F", "permuted", "strided", "reversed", "broadcast"])
    if kind == "F" or not values.ndim:
        return np.array(values, order="F")
    if kind == "permuted":
        order = choose.sample(range(values.ndim), values.ndim)
        return values.transpose(order).copy().transpose(np.argsort(order))
    if kind == "strided":
        return np.repeat(values, 2, -1)[..., ::2]
    if kind == "broadcast":
        return np.broadcast_to(values[:1].copy(), values.shape)
    return values[::-1].copy()[::-1] if kind == "reversed" else values


class Fields(dict):
    """Fills in one template. Axes and indexes are chosen to suit its operand `a`."""

    def __init__(self, choose, values):
        self.choose, self.values = choose, values
        self["a"] = self.operand(values)
        self.first = np.asarray(values[self["a"]])

    def __missing__(self, name):
        self[name] = self.operand(self.values) if name in "bc" else getattr(self, name)()
        return self[name]

    def operand(self, names):
        names = list(names)
        return self.choose.choice(self.choose.choice([names, names[-3:]]))

    def castable(self):
        kinds = {name: np.asarray(value).dtype for name, value in self.values.items()}
        return self.operand(name for name in kinds if np.can_cast(kinds[name], self.first.dtype))

    def number(self):
        return self.choose.choice(["0", "1", "2", "3", "2.0", "True", "np.int8(2)"])

    def wider(self):
        other = self.choose.choice(DTYPES.split())
        return repr(self.choose.choice([np.promote_types(self.first.dtype, other).name, "bool"]))

    def axis(self):
        return self.choose.randrange(-self.first.ndim, max(self.first.ndim, 1))

    def axes(self):
        several = tuple(axis for axis in range(self.first.ndim) if self.choose.random() < 0.5)
        axes = self.choose.choice([None, several, self.axis(), self.axis()])
        return f"axis={axes}, keepdims={self.choose.random() < 0.3}"

    def order(self):
        return self.choose.sample(range(self.first.ndim), self.first.ndim)

    def shape(self):
        sizes = [size for size in range(1, 65) if self.first.size % size == 0]
        shape = [*self.choose.choices(sizes, k=self.choose.randrange(3)), -1]
        return self.choose.sample(shape, len(shape))

    def _entry(self, size):
        start, stop = (self.choose.choice(["", self.choose.randint(-size, size)]) for _ in "ab")
        step = self.choose.choice([1, 1, 2, 3, -1, -2, 5])
        position = self.choose.randint(-size, size)
        return self.choose.choice([":", "1:", "None, :", f"{start}:{stop}:{step}", f"{position}"])

    def basic(self):
        shape = self.first.shape[: self.choose.randint(1, 4)]
        return ", ".join(map(self._entry, shape)) or self.choose.choice(["...", "()", "None"])

    def fancy(self):
        count = self.choose.choice([1, 3, 20])
        shape = self.first.shape[: self.choose.randint(1, 4)] or (1,)
        entries = [*map(self._entry, shape)]
        for axis in self.choose.choices(range(len(shape)), k=2):
            size = shape[axis]
            listed = [self.choose.randint(-size, max(size - 1, 0)) for _ in range(count)]
            # NumPy writes repeated indexes in an order that depends on their layout.
            computed = f"np.array({self['b']} != 0, order='C') * {max(size - 1, 0)}"
            entries[axis] = self.choose.choice([f"np.array({listed})", f"{listed}", computed])
        return ", ".join(entries)


class Generator:
    def __init__(self, seed):
        self.choose, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.is_complex = self.choose.random() < 0.1
        self.has_specials = not self.is_complex and self.choose.random() < 0.3
        self.sizes = self.choose.choices(SIZES, k=3)
        self.values = {f"x{at}": self.argument() for at in range(self.choose.randint(2, 4))}
        self.arguments = duplicate(tuple(self.values.values()))
        self.parameters = list(self.values)
        self.lines = []
        texts = [ELEMENTWISE, REDUCTIONS, SHAPES, INDEXING, WRITES]
        self.kinds = [*map(templates, texts if self.is_complex else [*texts, ORDERED, ORDERED])]

    def argument(self):
        shape = self.choose.choices(
            [*self.sizes * 3, 1], k=self.choose.choice([0, 1, 1, 2, 2, 2, 3])
        )
        while math.prod(shape) > MOST_ELEMENTS:
            shape.pop()
        dtype = np.dtype(self.choose.choice(DTYPES.split()))
        values = np.asarray(self.rng.integers(-3 if dtype.kind in "if" else 0, 4, shape), dtype)
        if dtype.kind == "f" and self.is_complex:
            values = np.asarray(values + 1j * np.flip(values))
        if dtype.kind == "f" and self.has_specials and values.size:
            for special in self.choose.choices([np.nan, np.inf, -np.inf], k=2):
                values.flat[self.choose.randrange(values.size)] = special
        return laid_out(values, self.choose)

    def statement(self, may_raise):
        """Add a statement that runs, or at most one that raises. Says whether it raised."""
        kind = self.choose.choice(self.kinds)
        template, name = self.choose.choice(kind), f"v{len(self.lines)}"
        operands = {key: value for key, value in self.values.items() if is_operand(value)}
        for _ in range(8 if operands else 0):
            fields = Fields(self.choose, operands)
            line = template.format_map(fields)
            sizes = [np.size(operands[fields[key]]) for key in "abc" if key in fields]
            if (
                len({fields.get(key) for key in "abc"}) > 2
                and math.prod(sizes) > 1e3 * MOST_ELEMENTS
            ):
                continue
            if "np.dot" in line and self.has_specials and min(sizes) == 1:
                continue  # BLAS scales by zero without reading, and so drops a NaN.
            line = line if template in templates(WRITES) else f"{name} = {line}"
            scope = dict(self.values)
            try:
                exec(line, {"np": np}, scope)
            except (ValueError, IndexError, TypeError, MemoryError) as error:
                if may_raise and isinstance(error, ValueError | IndexError):
                    self.lines.append(line)
                    return True
                continue
            if np.size(scope.get(name, 0)) <= MOST_ELEMENTS:
                self.keep(line, name, scope)
                break
        return False

    def keep(self, line, name, scope):
        value = scope.get(name, 0)
        if not is_operand(value) and is_whole(value) and not np.iscomplexobj(value):
            line, scope[name] = f"{line}; {name} = {name} % 7", value % 7
        self.lines.append(line)
        self.values = scope

    def case(self):
        raises = self.choose.random() < 0.1
        for _ in range(self.choose.randint(5, 18)):
            self.statement(may_raise=False)
        if raises:
            any(self.statement(may_raise=True) for _ in range(5))
        made = [name for name in self.values if name not in self.parameters]
        results = [name for name in made[:-2] if self.choose.random() < 0.4] + made[-2:]
        lines = [*self.lines, f"return [{', '.join(results)}]"]
        body = "".join(f"    {line}\n" for line in lines)
        source = f"def program({', '.join(self.parameters)}):\n{body}"
        return Case(source, [self.arguments], self.dynamic_axes())

    def dynamic_axes(self):
        size = self.sizes[0]
        if size < 2 or self.choose.random() < 0.7:
            return None
        return {
            name: {axis: "n" for axis, length in enumerate(argument.shape) if length == size}
            for name, argument in zip(self.parameters, self.arguments, strict=True)
        }


def array_program(seed):
    with warnings.catch_warnings(action="ignore"):
        return Generator(seed).case()
