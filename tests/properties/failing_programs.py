"""Random programs that raise at random places, having changed arrays, attributes and lists."""

import dataclasses
import types

from properties.array_programs import templates
from properties.control_programs import Generator
from properties.loop_programs import LoopGenerator

CHANGES = templates("""
    state.count += 1 ; state.last = {float} ; state.w = {vector} % 7
    state.w[{index}] = {float_name}
    state.log.append({float_name}) ; state.log.append(len(grown)) ; state.w = c ; state.w += 1
    state.best[{counter} % 2] = {counter} ; state.w, b = b, state.w
    new = {vector} % 7 | {fault} | {vector_name}[:] = new
    new = a.copy() | new[{index}] = 1 | {fault} | a[:] = new
""")
FAULTS = templates("""
    t = a[{counter} + 1] ; c[{counter} * 2] = s ; j = 6 // ({counter} - 2) % 7 ; t = b[{int}]
    assert {vector_name}[{index}] != 3 ; math.sqrt({float} - 1) ; a[{counter} + i] = 1
    p[{counter}, {counter}] = 2 ; assert state.count < 7 ; math.log({float_name})
""")


class FailingGenerator(Generator):
    grammar = Generator.grammar | {"change": CHANGES, "fault": FAULTS}

    def statement(self, depth):
        (kind,) = self.choose.choices(["change", "fault", None], [3, 1 + depth, 7])
        return self.expand(kind).split(" | ") if kind else super().statement(depth)

    def arguments(self, n, m, dtype, layout):
        w = self.rng.integers(0, 7, n).astype(dtype)
        state = types.SimpleNamespace(count=0, last=dtype(0), w=w, log=[], best=[0, 0])
        return (*super().arguments(n, m, dtype, layout), state)

    def case(self):
        case = super().case()
        source = case.source.replace("):", ", state):", 1)
        return dataclasses.replace(case, source=source, dynamic_axes=None)


class FailingLoopGenerator(LoopGenerator):
    """Loops that would be kernels or be shared, and fail in some iteration."""

    calls = 2
    grammar = LoopGenerator.grammar | {
        "write": templates("""
            a[{down}] = math.floor(math.sqrt({read} - 0.5) * 0) + {read} % 7
            c[{down}] = (c[{down}] + 1) % 7 ; p[{down}, {across}] = ({value}) % 7
            a[{down}] = (a[{down}] + math.sqrt(b[{down}] * 4.0 - 1) // 1) % 7
            q[{down}, {across}] = (q[{down}, {across}] + 6.0 // float({read} - 6)) % 7
            b[{down}] = (b[{down}] + a[order[{down}] + 1]) % 7 ; a[{down}] = b[{down} + i]
            a[{down}] = ({value}) % 7 ; p[{down}, {across} + i] = {read} % 7
            b[{down}] = (b[{down}] + math.log(math.exp({read} * 120.0)) // 100) % 7
        """)
    }

    def sizes(self):
        return self.choose.choice([9, 17, 40]), self.choose.choice([3, 8, 17])


def failing_program(seed):
    return FailingGenerator(seed).case()


def failing_loop_program(seed):
    return FailingLoopGenerator(seed).case()
