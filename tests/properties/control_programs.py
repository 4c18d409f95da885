"""Random programs with branches, loops, views and writes, each called with several arguments.

Arrays hold small whole numbers, and what is stored is reduced modulo 7, so nothing is rounded.
"""

import random

import numpy as np
from properties.array_programs import laid_out, templates
from properties.cases import Case

PREAMBLE = """\
def program(a, b, p, q, order, i, s):
    n, m = p.shape
    j, t, c = 1, a[0] * 0, a + 1
    r, grown = np.zeros((n, m), p.dtype), b[:1].copy()
    view, row = c[::-1], r[0]
"""
RESULTS = "return [a + b, c, r, grown, i, j, s, t]"

# Each field of a template is one of these. `index` is below n, and `column` below m.
GRAMMAR = {
    "vector_name": "a ; b ; c ; view",
    "matrix_name": "p ; q ; r",
    "int_name": "i ; j",
    "float_name": "s ; t",
    "int": """
        {int_name} ; {counter} ; {counter} ; 0 ; 1 ; 2 ; n ; {counter} + 1 ; {counter} - {int_name}
        int({float}) ; order[{index}] ; {vector}.argmax() ; min({counter}, {int_name}) ; len(grown)
        {counter} * {int_name} ; ({vector} > 2).sum() ; {counter} // 2
    """,
    "index": "({int}) % n ; {counter} % n ; {counter} % n ; -1 ; 0 ; order[{counter} % n]",
    "column": "({int}) % m ; {counter} % m ; -1 ; 0",
    "bound": "{counter} ; {counter} ; {int_name} ; {counter} + 1 ; -{counter} ; {index}",
    "float": """
        {float_name} ; {vector_name}[{index}] ; {matrix_name}[{index}, {column}] ; row[{column}]
        {float} + {float} ; {float_name} * {float_name} ; {vector}.sum() ; {vector}.max()
        {vector_name}[:{bound}].sum() ; {vector_name}[{bound}:{bound}].sum() ; {matrix}.min()
        a[:{counter}] @ c[:{counter}] ; max({float_name}, a[{index}]) ; abs({float_name} - 3)
        ({float} if {condition} else {float}) ; b[b > {float_name}].sum() ; grown.sum()
        {matrix_name}[{index}, :{bound}].sum() ; {vector_name}[{index}] ; grown[-1]
    """,
    "vector": """
        {vector_name} ; {vector_name} ; {vector_name}[::-1] ; ({vector} + {vector}) ; b[order]
        ({vector_name} * {float_name}) ; {matrix_name}[:, {column}] ; {matrix}.sum(axis=1)
        ({matrix_name} @ row) ; np.where({vector} > 2, {vector}, 1) ; np.cumsum({vector_name})
        np.concatenate([a[{counter}:], b[:{counter}]]) ; np.maximum({vector}, {float})
        np.roll({vector_name}, 1) ; np.zeros_like(a)
    """,
    "matrix": """
        {matrix_name} ; {matrix_name} ; ({matrix} - {matrix}) ; {matrix_name}[::-1] ; q[order]
        ({vector}[:, None] * row) ; ({matrix_name} + {vector}[:, None]) ; (p @ (q.T @ r % 3))
        ({matrix_name} - p.max(axis=1, keepdims=True)) ; {matrix_name}.T.copy().reshape(n, m)
    """,
    "condition": """
        {float} > {float} ; {int} < {int} ; {counter} % 2 == 0 ; {float} == 2 ; not {int_name}
        ({condition} and {condition}) ; ({condition} or {condition}) ; 1 <= {int} < 4
        ({vector} > 5).any() ; {vector_name}[{index}] > 2 ; ({counter} < n and a[{counter}] > 1)
    """,
    "write": """
        {int_name} = int({int}) % 7 ; {float_name} = ({float}) % 7 ; j += 1 ; i, j = j % 7, i
        {vector_name}[{index}] = ({float}) % 7 ; {vector_name}[{index}] = ({float}) % 7
        {matrix_name}[{index}, {column}] = ({float}) % 7 ; {vector_name}[:] = {vector} % 7
        {vector_name}[{bound}:{bound}] = {float_name} ; {vector_name}[1:] = {vector_name}[:-1]
        {vector_name}[:{counter}] = {vector_name}[:{counter}][::-1] ; row[:] = p[{index}]
        {matrix_name}[{index}] = {matrix_name}[{index}] ; {matrix_name}[...] = {matrix} % 7
        {matrix_name}[:, {column}] = {vector} % 7 ; {vector_name}[order] = {vector_name} % 5
        {matrix_name}[1:-1, 1:-1] = (p[2:, 1:-1] + p[:-2, 1:-1] + q[1:-1, 2:]) % 7
        p[{counter}:, :{int_name}] = q[{counter}:, :1] ; {vector_name}[{vector} > 2] = {float_name}
        c[c > 1] = c[c > 1] - 1 ; c += {vector} | c %= 7 ; r -= {matrix} | r %= 7
        a[0], a[{counter} % n] = a[{counter} % n], a[0] ; p[[0, -1]] = p[[-1, 0]]
        grown = np.concatenate([grown[-40:], {vector}[:2] % 7])
        grown = grown[: len(grown) // 2 + 1]
        old = {vector_name}[{bound}:] | {write} | t = old.sum() % 7
        old = {vector} + 1 | {write} | {vector_name}[:] = old % 7
        part = {matrix_name}[{index}] | part[{column}] = {float_name}
    """,
    "rebinding": "a, b = b, a ; p, q = q, p ; b = {vector} % 7 ; q = {matrix} % 7 ; b = b.copy()",
    "unchecked": "t = a[{int}] ; c[{counter} + 1] = s ; j = 6 // i ; c[:{counter}] = a[:i]",
    "range": """
        range(n) ; range(m) ; range(3) ; range(1, n - 1) ; range(n - 1, -1, -1) ; range({counter})
        range({counter} + 1, n) ; range(0, n, 2) ; range({int_name} % 5) ; reversed(range(m))
    """,
}
GRAMMAR = {name: templates(text) for name, text in GRAMMAR.items()}
_DEEPEST_EXPRESSION = 3
_DEEPEST_BLOCK = 3


class Generator:
    grammar = GRAMMAR
    calls = 3
    dtypes = (np.float64, np.float64, np.float32)

    def __init__(self, seed):
        self.choose, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.counters = []

    def expand(self, name, depth=0):
        if name == "counter":
            return self.choose.choice(self.counters or ["i", "j"])
        options = self.grammar[name]
        if depth >= _DEEPEST_EXPRESSION:
            options = sorted(options, key=lambda option: option.count("{"))[:3]
        first, *fields = self.choose.choice(options).split("{")
        pairs = (field.split("}") for field in fields)
        return first + "".join(self.expand(field, depth + 1) + text for field, text in pairs)

    def block(self, depth, count):
        return [f"    {line}" for _ in range(count) for line in self.statement(depth)]

    def inner(self, depth):
        return self.block(depth + 1, self.choose.randint(1, 3))

    def statement(self, depth):
        weights = {"write": 20, "rebinding": 1.5, "unchecked": 0.4}
        weights |= {"leave": 2.5 if self.counters else 0.4}
        if depth < _DEEPEST_BLOCK:
            weights |= {"branch": 5, "loop": 14 / (1 + 2 * depth)}
        (kind,) = self.choose.choices(list(weights), list(weights.values()))
        if kind in GRAMMAR:
            return self.expand(kind).split(" | ")
        return getattr(self, kind)(depth)

    def leave(self, depth):
        ways = [
            RESULTS,
            "raise ValueError('stop')",
            *["break", "continue"] * 3 * len(self.counters),
        ]
        return [f"if {self.expand('condition')}:", f"    {self.choose.choice(ways)}"]

    def branch(self, depth):
        lines = [f"if {self.expand('condition')}:", *self.inner(depth)]
        if self.choose.random() < 0.2:
            lines += [f"elif {self.expand('condition')}:", *self.inner(depth)]
        return lines + (["else:", *self.inner(depth)] if self.choose.random() < 0.5 else [])

    def loop(self, depth):
        name = f"k{depth}"
        counted = [f"for {name} in {self.expand('range')}:"]
        through = [f"for {name}, t in enumerate({self.expand('vector')}[:5] % 7):"]
        test = f"while {name} < 4 and {self.expand('condition')}:"
        lines = self.choose.choice(
            [*[counted] * 4, through, [f"{name} = 0", test, f"    {name} += 1"]]
        )
        self.counters.append(name)
        lines = lines + self.inner(depth)
        self.counters.pop()
        return lines + (["else:", *self.inner(depth)] if self.choose.random() < 0.1 else [])

    def arguments(self, n, m, dtype, layout):
        choose = random.Random(layout)
        arrays = []
        for shape in (n, n, (n, m), (n, m)):
            values = self.rng.integers(0, 7, shape).astype(dtype)
            arranged = laid_out(values, choose) if layout else values
            arrays.append(arranged if arranged.flags.writeable else values)
        return (*arrays, self.rng.integers(0, n, n), self.choose.randrange(5), dtype(2))

    def body(self):
        return self.block(0, self.choose.randint(2, 4))

    def sizes(self):
        return self.choose.choice([1, 2, 3, 5, 9, 18]), self.choose.choice([1, 2, 4, 7, 19])

    def case(self):
        lines = [*self.body(), f"    {RESULTS}"]
        dtype = self.choose.choice(self.dtypes)
        n, m = self.sizes()
        layout = self.choose.choice([0, 0, self.choose.random()])
        is_dynamic = self.choose.random() < 0.3
        lengths = [n + 1, n + 4, 2] if is_dynamic else [n] * 3
        calls = [self.arguments(length, m, dtype, layout) for length in lengths[: self.calls]]
        axes = {name: {0: "n"} for name in ("a", "b", "p", "q", "order")}
        return Case(PREAMBLE + "\n".join(lines) + "\n", calls, axes if is_dynamic else None)


def control_program(seed):
    return Generator(seed).case()


class ViewGenerator(Generator):
    """Points its variables at other parts of its arrays, as often as it writes."""

    grammar = GRAMMAR | {
        "write": templates("""
            row = {matrix_name}[{index}] ; view = {matrix_name}[:, {column}] ; view = a ; row = r[0]
            c = r[:, {column}] ; row = row * 1 ; grown = c[{index}:] ; grown = grown[-2:]
            row[{column}] = ({float}) % 7 ; row += 1 | row %= 7 ; grown[0] = {float_name}
            {vector_name}[{index}] = ({float}) % 7 ; {matrix_name}[{index}] = row
            {matrix_name}[{index}, {column}] = ({float}) % 7 ; view[:] = {vector} % 7
        """)
    }


def view_program(seed):
    return ViewGenerator(seed).case()


class MixedGenerator(Generator):
    """Gives its numbers another type on each path, and returns them as they are."""

    dtypes = (np.float64, np.float32, np.int64, np.int32, np.uint8)
    grammar = GRAMMAR | {
        "number": templates("""
            {float_name} ; {float_name} ; 0 ; 0.1 ; 2 ; True ; 1e-60 ; {int_name} ; a[{index}]
            order[{index}] ; (b[{index}] > 2) ; max({number}, {number}) ; min(s, {number})
            ({number} if {condition} else {number}) ; ({float_name} + {number}) ; (-{float_name})
            ({number} * {float_name}) ; ({float_name} - 3) ; abs({float_name}) ; float({float_name})
            ({float_name} or {number}) ; ({number} / 2) ; ({number} < {number})
            np.maximum({float_name}, {number}) ; np.array([{float_name}, {number}]).max()
        """),
        "condition": templates("""
            {number} > {number} ; {counter} % 2 == 0 ; {float_name} == 2 ; not {float_name}
            a[{index}] > 2 ; b[{counter} % n] > 3 ; isinstance({float_name}, int)
        """),
        "write": templates("""
            {float_name} = {number} % 7 ; {float_name} = {number} % 7 ; {float_name} = 0
            {float_name} = min({float_name}, a[{index}]) ; {float_name} = np.inf ; s, t = t, s
            {float_name} += b[{index}] ; c[{index}] = {float_name} % 7 ; j = int({number}) % 7
            c[:] = (a * {float_name}) % 7 ; {float_name} = 6 // {float_name}
        """),
        "vector": templates("a ; b ; c"),
        "int": templates("{int_name} ; {counter} ; 1 ; order[{counter} % n]"),
        "rebinding": templates("a, b = b, a"),
    }


def mixed_program(seed):
    return MixedGenerator(seed).case()
