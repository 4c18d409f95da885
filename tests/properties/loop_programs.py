"""Random nests of counted loops over elements, many of whose iterations are independent."""

import numpy as np
from properties.array_programs import templates
from properties.control_programs import Generator

# `down` is an index that is safe for an axis of length n, and `across` for one of length m.
GRAMMAR = {
    "read": """
        a[{down}] ; b[{down}] ; c[{down}] ; p[{down}, {across}] ; q[{down}, {across}] ; {scalar}
        r[{down}, {across}] ; q[{down}, {across}] ; b[{down}] ; {scalar} ; view[{down}]
    """,
    "value": """
        {read} ; {read} ; {read} + {value} ; {read} * {read} ; abs({read} - {read})
        q[{down}].sum()
        ({read} if {condition} else {read}) ; {read} + a.dtype.type({down}) ; q[{down}] @ p[{down}]
        max({read}, {read}) ; np.float32(math.sqrt({read} * 0 + 4)) ; (q[{down}, :3] * {read}).sum()
    """,
    "condition": "{read} > {read} ; {read} == 2 ; {down} > 1 ; {read} > 3",
    "write": """
        c[{down}] = ({value}) % 7 ; a[{down}] = ({value}) % 7 ; r[{down}, {across}] = ({value}) % 7
        p[{down}, {across}] = ({value}) % 7 ; r[{down}, {across}] = ({value}) % 7
        {scalar} = ({scalar} + {value}) % 7 ; r[{down}] = (q[{down}] - q[{down}].max()) * {read} % 7
        c[{down}] = (c[{down}] + {value}) % 7 ; {scalar} = {read}
        r[{down}, :2] = (r[{down}, :2] + p[{down}, 1:3] * {read}) % 7
        c[{down}] = max(c[{down} - 1], min({read}, 5), {read})
    """,
}
RANGES = {"down": "n", "across": "m"}


class LoopGenerator(Generator):
    grammar = {name: templates(text) for name, text in GRAMMAR.items()}  # noqa: RUF012

    calls = 1
    dtypes = (np.float64, np.float32, np.int64, np.int32)

    def __init__(self, seed):
        super().__init__(seed)
        self.names = {"down": [], "across": [], "scalar": []}

    def expand(self, name, depth=0):
        if name not in self.names:
            return super().expand(name, depth)
        if not self.names[name]:
            return "0"
        chosen = self.choose.choice([*self.names[name], *self.names[name][:1] * 2])
        return f"{chosen} - 1" if name in RANGES and self.choose.random() < 0.06 else chosen

    def statement(self, depth):
        kinds = ["write", "branch", "loop"]
        (kind,) = self.choose.choices(kinds, [6, 1.5, 4] if depth < 3 else [1, 0, 0])
        return [self.expand(kind)] if kind == "write" else getattr(self, kind)(depth)

    def loop(self, depth):
        axis, name = self.choose.choice(list(RANGES)), f"k{depth}"
        size = RANGES[axis]
        limits = self.choose.choice([size, size, f"1, {size}", "3", f"{size} - 1, -1, -1"])
        saved = {key: list(names) for key, names in self.names.items()}
        lines = [f"for {name} in range({limits}):"]
        self.names[axis].append(name)
        if not depth or self.choose.random() < 0.4:
            lines.append(f"    x{depth} = b[{self.expand('down')}]")
            self.names["scalar"].append(f"x{depth}")
        count = self.choose.choice([1, 1, 2, 3])
        lines += self.block(depth + 1, count)
        if not depth:
            whole = {"down": f"c[{name}]", "across": f"r[-1, {name}]"}[axis]
            lines += [f"    {whole} = {self.expand('scalar')}"] * self.choose.randrange(2)
        self.names = saved
        return lines

    def body(self):
        return [f"    {line}" for _ in range(3) for line in self.loop(0)]

    def sizes(self):
        return self.choose.choice([9, 10, 17]), self.choose.choice([3, 8, 11])


def loop_program(seed):
    return LoopGenerator(seed).case()
