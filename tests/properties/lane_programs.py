"""Random loops that can run in lanes: pairs that add into totals, and recurrences for each row.

Their floats are not whole numbers, so a sum in another order has other bits. Some indexes and roots
are out of range in a few calls.
"""

import random

import numpy as np
from properties.cases import Case

from numfuse.loops.passes.lanes import plans, privatisation, short_rows, vectorisation

_HEAD = """\
def program(x, w, keys, out, table):
    n, m = table.shape
    f, h, counts = np.zeros_like(x), np.zeros_like(w), np.zeros(5, np.int64)
    total, least, hits, where = {zero}, w.dtype.type(9), 0, -1
    e = np.zeros(3, x.dtype)
    {copies}
"""
_RESULT = "    return f, h, counts, total, least, hits, where, out, table"
# `{i}` and `{j}` index the first axis of any array, and `{k}` the second of `table`.
_GRAMMAR = {
    "read": """w[{i}] ; w[{j}] ; x[{j}, 0] ; x[{i}, 2] ; s ; s ; d[1]
        table[{i}, {k}] ; w[keys[{j}]]""",
    "value": """{read} ; {read} * {read} ; {read} / (abs({read}) + 1) ; {read} - {value}
        max({read}, {read}) ; np.sqrt(abs({read})) ; ({read} if {test} else {read}) ; d.max()""",
    "test": "{read} < {read} ; {read} > 0.5 ; {i} != {j} ; keys[{j}] % 3 == 0 ; {read} > 0.9",
    "local": """s = {value} ; s = s / 2 + {value} ; d = x[{i}] - x[{j}] ; d = d * {read}
        d[0] = {value} ; d = d[::-1] / 2 ; s = w.dtype.type(math.sqrt({read} + 0.95))""",
    "parts": """for c in range(3): e[c] = d[c] * {read} ; for c in range(3): f[{j}, c] += e[c]
        for c in range(3): f[{i}, c] -= d[c] * s ; for c in range(2): e[c] = {value}
        e[:] = d ; s = e[2] + s / 2""",
    "own": "f[{j}] += d ; h[{j}] += {value} ; out[{j}] -= d * s ; h[{j}] = {value}",
    "total": """f[{i}] -= d * s ; h[{i}] += {value} ; total += {value} ; total -= {read}
        least = min(least, {value}) ; hits += 1 ; counts[keys[{j}] % 5] += 2 ; out[{i}] += d
        least, where = ({read}, {j}) if s < least else (least, where)
        counts[int(abs(s) * 2)] += 1""",
    "cell": """row[{k}] = {value} + row[{k} - 1] / 2 ; s = row[{k}] + s / 4 ; row = row[::-1] / 2
        row[keys[{j}] % m] += s ; table[{j}, {k}] = {value} ; s = row.min() ; row += table[{j}]""",
}


def always_use_lanes(monkeypatch):
    """Take every loop that may run in lanes or tiles, however little that gains."""
    for module, name, value in [
        (plans, "_LEAST_WORK", 0),
        (plans, "_LEAST_GAIN", 0.5),
        (plans, "_THREADED_WORK", 2000),
        (vectorisation, "_CHUNK", 32),
        (short_rows, "_FEWEST_USES", 2),
        (privatisation, "_LEAST_WORK", 0),
        (privatisation, "_WORK_FOR_EACH_ELEMENT", 2),
    ]:
        monkeypatch.setattr(module, name, value)


class _Generator:
    def __init__(self, seed):
        self.choose = random.Random(seed)
        self.names = {"i": "i", "j": "i", "k": "0"}

    def __getitem__(self, name):
        if name in self.names:
            return self.names[name]
        options = _GRAMMAR[name].replace("\n", ";").split(";")
        return self.choose.choice(options).strip().format_map(self)

    def block(self, kinds, depth=0):
        lines = []
        for _ in range(self.choose.randint(1, 4 - depth)):
            kind = self.choose.choice([*kinds, *["branch"] * (depth < 2)])
            lines += getattr(self, kind)(kinds, depth + 1) if hasattr(self, kind) else [self[kind]]
        return [f"    {line}" for line in lines]

    def branch(self, kinds, depth):
        lines = [f"if {self['test']}:", *self.block(kinds, depth)]
        ending = self.choose.choice([[], [], ["else:", *self.block(kinds, depth)]])
        return [*lines, *["    continue"] * (self.choose.random() < 0.15), *ending]

    def inner(self, kinds, depth):
        outer, self.names = self.names, self.names | {"k": "k"}
        limits = self.choose.choice(["m", "m", "1, m", "m - 1, -1, -1", "keys[i] % m", "i % m, m"])
        lines = [f"for k in range({limits}):", *self.block(["cell", "cell", "local"], depth)]
        if self.choose.random() < 0.25:
            lines += [f"    if {self['test']}:", "        break"]
        self.names = outer
        return lines

    def settle(self, kinds, depth):
        return ["s = np.fmin(abs(s), 40)", "while s > 0.1:", "    s = s / 2"]

    def grid(self, kinds, depth):
        choice = self.choose.choice
        rows, back = choice(["11", "m", "keys[i] % m"]), choice([1, 1, 2])
        border = choice(["g[0, 0] = s", "g[:, 0] = w[i]", "g[0] = row", "g[3, 1] = 2", "pass"])
        return [
            f"g = np.full(({'13' if rows == '11' else 'm + 2'}, m), {choice(['1', 's'])}, x.dtype)",
            border,
            f"for a in range({rows}):",
            f"    for b in range({choice(['1, m', '2, m - 1'])}):",
            f"        g[a + {back}, b] = (g[a, b - 1] + g[a + {back}, b - 1] * row[b]) / 2",
            f"s = g[{choice([f'{rows} + {back - 1}', f'{rows} + {back - 1}', '-1', '1'])}, -1]",
        ]

    def pairs(self):
        self.names |= {"j": "j"}
        limits = self.choose.choice(["i", "i + 1, n", "i + 1, n", "n", "n - 1, i, -1"])
        start = ["    d, s = x[i] - x[j], w[j]"]
        body = start + self.block(["local", "own", "total", "total", "parts"])
        return [f"    for j in range({limits}):", *(f"    {line}" for line in body)]

    def rows(self):
        start = ["    d, s, row = x[i].copy(), w[i], table[i].copy()"]
        loops = [f"    {line}" for line in self.inner([], 1)]
        kinds = ["local", "own", "total", "cell", "settle", "parts", "grid"]
        return start + loops + self.block(kinds) + ["    h[i] += s + row[-1]"]


def lane_program(seed):
    generator, numbers = _Generator(seed), np.random.default_rng(seed)
    choose = generator.choose
    lines = ["for i in range(n):", *choose.choice([generator.pairs, generator.rows])()]
    copies = choose.choice(["pass", "out, table = out.copy(), table.copy()"])
    head = _HEAD.format(zero=choose.choice(["0.0", "w.dtype.type(0)"]), copies=copies)
    source = "\n".join([head + "\n".join(f"    {line}" for line in lines), _RESULT, ""])
    real, is_dynamic = choose.choice([np.float64, np.float32]), choose.random() < 0.3

    def arguments(n, m, is_wild):
        keys = numbers.integers(-n, n, n) if n else np.zeros(0, np.int64)
        x, w, out, table = (numbers.uniform(-0.5, 1, at) for at in ((n, 3), n, (n, 3), (n, m)))
        if is_wild and n:
            keys[choose.randrange(n)] = n + 99
            w[choose.randrange(n)] = choose.choice([-3, np.nan, np.inf])
        return x.astype(real), w.astype(real), keys, out.astype(real), table.astype(real)

    n, m = choose.choice([16, 21, 37, 70]), choose.choice([5, 8, 13])
    calls = [arguments(n, m, is_wild) for is_wild in (False, True)]
    if not is_dynamic:
        return Case(source, calls)
    axes = {name: {0: "n"} for name in ("x", "w", "keys", "out")} | {"table": {0: "n", 1: "m"}}
    return Case(source, [*calls, arguments(2, 3, False), arguments(0, 3, False)], axes)
