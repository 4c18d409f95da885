"""`vmap`, against a Python loop."""

import dataclasses

import numpy as np
import pytest
from harness import BACKENDS, assert_same

import numfuse as nf

A = np.arange(24.0).reshape(2, 3, 4) / 7
ROWS = np.array([[1.0, -2.0], [-3.0, 4.0], [0.0, 5.0]])


def interpreted(function, **options):
    return nf.jit(function, backend="reference", **options)


def test_axes_in_and_out():
    def function(tree, scale, *, shift):
        return {"sum": tree["a"].sum(0) * tree["b"] * scale + shift, "fixed": scale}, 1

    mapped = nf.vmap(function, ({"b": None, "a": -1}, None), ({"sum": 1, "fixed": None}, 0))
    found = interpreted(mapped)({"a": A, "b": ROWS[:, 0]}, 2.0, shift=np.arange(4))
    expected = A.sum(0) * ROWS[:, :1] * 2 + np.arange(4)
    assert_same(found, ({"sum": expected, "fixed": 2.0}, np.ones(4, int)))


def test_nesting():
    pairs = nf.vmap(nf.vmap(lambda a, b: np.linalg.norm(a - b), [None, 0]), (0, None))
    assert_same(pairs(A[0], A[1, :2]), np.linalg.norm(A[0][:, None] - A[1, :2], axis=-1))


def test_sizes_that_are_given_or_zero():
    assert_same(interpreted(nf.vmap(lambda: 1.5, axis_size=2))(), np.full(2, 1.5))
    assert_same(interpreted(nf.vmap(np.cumsum))(ROWS[:0]), ROWS[:0])


def test_an_ensemble_of_objects():
    @dataclasses.dataclass
    class Member:
        weight: np.ndarray
        activation: object
        gain: float
        depth: int

    def apply(member, x):
        return member.activation(member.weight @ x) * member.gain * member.depth

    found = interpreted(nf.vmap(apply, (0, None)))(Member(ROWS, np.tanh, 0.5, 3), ROWS[0])
    assert_same(found, np.tanh(ROWS @ ROWS[0]) * 1.5)


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_untaken_branch_never_raises_hangs_or_leaks(backend):
    def function(x, index, table):
        if index < len(table):
            x = x + table[index]
        if x <= 0:
            return -x
        assert x > 0
        while x < 10:  # Endless if x is negative.
            x = 2 * x
        return np.log(x) + np.sqrt(x)

    def both(xs, indexes):
        return nf.vmap(nf.value_and_grad(function), (0, 0, None))(xs, indexes, ROWS[0])

    found = nf.jit(both, backend=backend)(np.array([3.0, -1.0, 0.0]), np.array([0, 99, 1]))
    assert_same(found, (np.array([np.log(16) + 4, 1, 2]), np.array([0.75, -1, -1])))


def test_a_taken_branch_raises():
    with pytest.raises(IndexError):
        interpreted(nf.vmap(lambda index: ROWS[index]))(np.array([0, 3]))


def test_writes_reach_the_mapped_argument():
    def function(column, out):
        column[0] = column.sum()
        out += column

    rows, out = ROWS.copy(), np.ones((2, 3))
    assert interpreted(nf.vmap(function, (1, 0)))(rows, out) is None
    expected = np.vstack([ROWS.sum(0), ROWS[1:]])
    assert_same((rows, out), (expected, 1 + expected.T))


def test_changes_that_elements_would_share_are_refused():
    total, log = np.zeros(2), []

    def accumulates(row):
        total[:] += row

    def appends(row):
        log.append(row)

    def stores(tree):
        tree["a"] = 1

    for function, argument in [(accumulates, ROWS), (appends, ROWS), (stores, {"a": ROWS})]:
        with pytest.raises(nf.CaptureError, match=f"`{function.__name__}`.* changes"):
            nf.vmap(function)(argument)


@pytest.mark.filterwarnings("ignore::numfuse.HostCallWarning")
def test_host_calls_are_made_for_each_element_in_turn(capsys):
    def function(x, generator):
        print("next")
        noise = generator.random()
        print(x)
        return x + noise - generator.random()

    found = interpreted(nf.vmap(function, (0, None)))(ROWS[0], np.random.default_rng(0))
    printed, generator = capsys.readouterr().out, np.random.default_rng(0)
    assert_same(found, np.array([function(x, generator) for x in ROWS[0]]))
    assert printed == capsys.readouterr().out


def test_unequal_sizes_name_both_arguments():
    def function(left, right):
        return left + right["b"]

    message = r"3 for `left` along axis 0, but 2 for `right\['b'\]` along axis 0"
    with pytest.raises(ValueError, match=message):
        nf.vmap(function)(ROWS, {"b": ROWS[0]})
    dynamic = interpreted(nf.vmap(function), dynamic_axes={"left": {0: "n"}, "right": {0: "m"}})
    with pytest.raises(ValueError, match=message):
        dynamic(ROWS, {"b": ROWS[0]})


@pytest.mark.parametrize(
    ("axes", "argument", "message"),
    [
        ({"in_axes": 2}, ROWS, "axis 2 of `x`"),
        ({}, 1.0, "`x`, which is a Python float"),
        ({"in_axes": None}, ROWS, "no array to map over"),
        ({"in_axes": (0, 0)}, ROWS, "`in_axes` does not fit"),
        ({"out_axes": None}, ROWS, "differs between elements"),
        ({"out_axes": 2}, ROWS, "which has 2 axes"),
        ({"axis_size": 2}, ROWS, "2 for `axis_size`"),
    ],
)
def test_bad_axes(axes, argument, message):
    with pytest.raises(ValueError, match=message):
        nf.vmap(lambda x: 2 * x, **axes)(argument)


@pytest.mark.parametrize("backend", BACKENDS)
def test_sizes_that_depend_on_the_element_must_turn_out_equal(backend):
    def windows(table, starts):
        return nf.vmap(lambda start: table[:, start : start + 2])(starts)

    def both(table, starts):
        return windows(table, starts), nf.grad(lambda t: windows(t, starts).sum())(table)

    fast = nf.jit(both, backend=backend)
    expected = np.stack([A[0, :, 2:], A[0, :, 1:3]]), np.tile([0.0, 1, 2, 1], (3, 1))
    assert_same(fast(A[0], np.array([2, 1])), expected)
    with pytest.raises(ValueError, match="differs between the elements: 2 against 1"):
        fast(A[0], np.array([2, 3]))


@pytest.mark.parametrize("options", [{}, {"dynamic_axes": {"rows": {0: "count"}}}])
def test_what_every_element_raises_is_raised_for_the_first(options):
    def check(row):
        raise ValueError(f"cannot take {row[1]}", row)

    with pytest.raises(ValueError, match=r"cannot take -2\.0") as caught:
        interpreted(lambda rows: nf.vmap(check)(rows), **options)(ROWS)
    assert_same(caught.value.args[1], ROWS[0])


@dataclasses.dataclass
class Block:
    weight: np.ndarray
    heads: int = 2
    eps: float = dataclasses.field(default=0.5, metadata={"static": True})


def test_settings_that_the_elements_share_stay_settings():
    made = interpreted(nf.vmap(Block))(ROWS)
    assert_same((made.weight, made.heads, made.eps), (ROWS, 2, 0.5))

    def loss(block, row):
        return block.weight @ row * block.eps * block.heads

    slopes = interpreted(nf.vmap(nf.grad(loss), (None, 0)))(Block(ROWS[0]), ROWS)
    assert_same((slopes.weight, slopes.heads, slopes.eps), (ROWS, 2, 0.5))


def test_settings_that_differ_are_stacked_unless_static():
    made = interpreted(nf.vmap(lambda row: Block(row, int(row[0]))))(ROWS)
    assert_same(made.heads, np.array([1, -3, 0]))
    with pytest.raises(ValueError, match=r"`result\.eps` is a static field"):
        interpreted(nf.vmap(lambda row: Block(row, eps=row[0])))(ROWS)


@pytest.mark.parametrize("run", [lambda function: function, interpreted])
def test_scan_runs_through_stacked_layers(run):
    def network(blocks, x):
        return nf.scan(lambda x, own: (x * own.weight + own.heads * own.eps, x), x, blocks)

    states = [np.ones(2)]
    for row in ROWS:
        states.append(states[-1] * row + 1)
    assert_same(run(network)(Block(ROWS), np.ones(2)), (states[-1], np.stack(states[:-1])))


@pytest.mark.parametrize("run", [lambda function: function, interpreted])
def test_scan_widens_a_carry_that_starts_as_an_int(run):
    found = run(lambda x: nf.scan(lambda total, item: (total + item, total), 0, x)[1])(A[0, 0])
    assert_same(found, np.cumsum([0, *A[0, 0, :-1]]))
    with pytest.raises(TypeError, match="cast"):  # Here the first float comes too late.
        run(lambda x: nf.scan(lambda pair, item: ((pair[1], item), pair[0]), (0, 0), x))(A[0, 0])


def test_a_list_that_a_loop_fills_is_a_list_of_leaves():
    def squares(block):
        found = []
        for row in block:
            found.append(row * row)
        return found

    assert_same(interpreted(nf.vmap(squares))(A), squares(A.swapaxes(0, 1)))
    sums = interpreted(lambda block: nf.tree.map(np.sum, squares(block)))(A[0])
    assert_same(sums, [row.sum() for row in squares(A[0])])


def test_a_list_of_unknown_length_is_no_tree():
    def halves(x):
        found = [x]
        while found[-1] > 1:
            found.append(found[-1] / 2)
        return found

    with pytest.raises(nf.CaptureError, match="changes at run time"):
        interpreted(nf.vmap(halves))(ROWS[0])
    with pytest.raises(nf.CaptureError, match="changes at run time"):
        interpreted(lambda x: nf.tree.map(np.sum, halves(x[0])), strict=True)(np.array([4.0]))


def test_braces_in_a_key_are_not_a_format():
    with pytest.raises(ValueError, match=r"unequal sizes.*x_\{a\}"):
        nf.vmap(lambda d: d["x_{a}"] + d["b"])({"x_{a}": np.ones(2), "b": np.ones(3)})


def test_a_sum_of_a_view_that_cannot_be_merged_compiles():
    def f(p):
        z, a = p[:3] * 1, np.outer(p[:3], p[1:])
        for i in range(2):
            z[1:] -= z[:-1] * a[-1, i - 1]
            inner = nf.grad(lambda u: np.sum(np.sin(u * p[:3])) * p.mean())
            z *= np.cos(inner(np.einsum("ij,j,i->i", a, p[1:], p[:3])))
        return z.sum()

    points = np.random.default_rng(0).normal(size=(4, 2))
    wanted = [nf.grad(f)(point) for point in points.T]
    np.testing.assert_allclose(nf.jit(nf.vmap(nf.grad(f), 1), strict=True)(points), wanted)
