"""Arrays of records and of dates, and masked arrays, against NumPy."""

import copy
import math
import warnings

import numpy as np
import pytest

import numfuse as nf

BODY = np.dtype([("x", "f8"), ("v", "f8", 2), ("id", "i4"), ("in", [("a", "u1"), ("t", "M8[D]")])])
PAIR = np.dtype([("key", "i4"), ("value", "f8")], align=True)
TABLE = np.array([(3, 0.5), (1, 2.5)], PAIR)
HOUR = np.timedelta64(1, "h")


def same(got, want, where="result"):
    assert type(got) is type(want), f"{where}: {type(got)}, not {type(want)}"
    if isinstance(want, tuple | list):
        assert len(got) == len(want), where
        for at, pair in enumerate(zip(got, want, strict=True)):
            same(*pair, f"{where}[{at}]")
    elif isinstance(want, np.ma.MaskedArray):
        if want is not np.ma.masked:
            for name in ("data", "mask", "fill_value"):
                same(getattr(got, name), getattr(want, name), f"{where}.{name}")
    elif isinstance(want, np.ndarray | np.generic):
        assert (got.shape, repr(got.dtype)) == (want.shape, repr(want.dtype)), where
        for name in want.dtype.names or ():
            same(got[name], want[name], f"{where}[{name}]")
        if want.dtype.kind in "fc":
            np.testing.assert_allclose(
                got, want, 1e-6 if want.itemsize < 8 else 1e-12, 0, True, where
            )
        elif not want.dtype.names:
            np.testing.assert_array_equal(got, want, where)
    else:
        assert got == want, where


def agree(fast, function, args):
    ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        want = function(*theirs)
    same(fast(*ours), want)
    same(ours, theirs, "arguments")


def check(function, *args, backend="reference"):
    agree(nf.jit(function, strict=True, backend=backend), function, args)


def bodies(n=5):
    made, steps = np.zeros(n, BODY), np.arange(n)
    made["x"], made["id"], made["v"] = (
        np.sin(steps),
        (steps * 3) % 5,
        np.cos(steps)[:, None] * [1, 2],
    )
    made["in"]["t"] = np.datetime64("2020-02-27") + steps
    return made


def pairs(n=6):
    made = np.zeros(n, PAIR)
    made["key"], made["value"] = (np.arange(n) * 5) % 3, np.sin(np.arange(n))
    return made


def stamps(n=7):
    made = np.datetime64("1969-12-30T22:00:00") + (np.arange(n) * 7 % 5) * 2_000_011
    made[2] = "NaT"
    return made


def fields(a, dt):
    a["x"] += dt * a["v"][:, 0]
    a[1]["id"] = 7
    a["in"]["t"] += 1
    a[2]["v"] *= 2
    a["v"][a["x"] > 0] = 0
    return a["x"].sum(), a[3]["in"]["t"], a[0][2], len(a), len(a[0]), a.shape, a.dtype.names, a


def rows(a, b):
    a[0], a[1] = (4, a[2]["value"]), a[3]
    a[a["key"] == 1] = (9, 9.5)
    a[[4, 5]] = a[[5, 4]]
    b[1:] = b[:-1]
    key, value = a[2]
    a[2:4] = [(key, 1.0), (2, value)]
    return a[a["value"] > 0], a[::2], a[1], b[[0, 2]], a == a[::-1], a[["value"]], TABLE[1]["key"]


def loops(a):
    best, total = a[0], 0.0
    for r in a:
        r["value"] *= 2
        total += r["value"] * r["key"]
    for i in range(len(a)):
        if a[i]["value"] > best["value"]:
            best = a[i]
    return total, best, [r["key"] for r in a[:2]]


def made_inside(x):
    table = np.zeros(len(x), [("rank", "i4"), ("score", "f8"), ("name", "U3")])
    table["score"], table["rank"] = x * 2, np.argsort(x)
    out = np.empty(3, PAIR)
    for i in range(3):
        out[i] = (i, x[i])
    listed = np.array([(1, x[0]), (2, 3.0)], PAIR)
    joined = np.concatenate([out, listed, np.ones(1, PAIR)])
    return table, np.sort(joined, order="value"), np.zeros_like(out), joined.copy()[1]


def recarrays(a, x):
    for i in range(len(a)):
        a[i].value += a[i].key
    a.key = a.key + 1
    made = np.rec.fromarrays([x, x > 0], names="x,up")
    return a.value[a.key > 1], a[1:], made[made.up], np.zeros(2, PAIR).view(np.recarray).key


def one_record(r):
    r["value"] += r["key"]
    return r["value"]


def arithmetic(t, start):
    d, e = t - start, np.diff(t)
    return (
        *(d, e, t + HOUR, 2 * HOUR + t, t - 5, -d, abs(d), d * 3, 0.5 * d, d / 7, d // -7, d / 2.5),
        *(d / HOUR, d // HOUR, d % HOUR, d / 0, d // (d - d), start + np.arange(3) * HOUR),
        *(t[2] <= t, t[2] < t[0], t[0] >= t[2], t[0] > t[2], t[2] <= t[2], t < t[::-1]),
        *(t > start, t <= t[0], t == t, t != t, d >= HOUR, np.isnat(t), t[1] - t[0], start + 1),
    )


def conversions(t, n):
    units = [t.astype(f"M8[{unit}]") for unit in ("Y", "M", "W", "D", "15m", "ms")]
    months = units[1]
    return (
        *(units, months.astype("M8[D]"), (months + 11).astype("M8[h]"), units[0].astype("M8[W]")),
        *(
            t.astype("i8"),
            t.view("i8"),
            (t - t[0]).astype(float),
            n.astype("m8[s]"),
            n.view("M8[D]"),
        ),
        *(
            (n / 0.7).astype("m8[D]"),
            np.timedelta64(n[1], "m"),
            np.datetime64(t[0], "D"),
            t - months,
        ),
    )


def orderings(t):
    d, clean = t - t[0], t[~np.isnat(t)]
    ordered = np.sort(t)
    return (
        *(t.min(), t.max(), clean.max(), np.min(clean), t.argmax(), clean.argmin(), np.ptp(clean)),
        *(ordered, np.argsort(t, kind="stable"), np.searchsorted(ordered, t), np.unique(t)),
        *(d.sum(), d[3:].mean(), np.cumsum(d), np.median(d), np.median(d[3:]), np.isin(t, t[:3])),
        *(np.maximum(t, t[0]), np.fmin(t, t[0]), np.where(d > HOUR, t, np.datetime64("NaT"))),
        *(np.concatenate([t, t.astype("M8[D]")]), max(clean), np.diff(t, prepend=t[0])),
    )


def sessions(t, gap):
    out, last, count = np.full(len(t), np.datetime64("NaT"), t.dtype), t[0], 0
    longest = np.timedelta64(0, "s")
    for i, now in enumerate(t):
        if now - last > gap:
            count += 1
            out[i] = now
            longest = max(longest, now - last)
        last = now
    t[0], t[1] = "2001-02-03", np.datetime64("2001-02-04")
    t[3:] += gap
    days = np.arange(np.datetime64("2020-02-27"), np.datetime64("2020-03-02"))
    return out, count, longest, days, np.arange(last, last + 3 * gap, gap), f"{gap}"


def readings(dtype=float):
    data = np.array([[2, -9, 5, 1], [0, -9, 4, 3], [7, -9, -1, 2]], dtype)
    return np.ma.array(data, mask=(data == -9) | (data == 4))


def masking(x):
    made = np.ma.array(x, mask=x < 0, fill_value=-1)
    others = [np.ma.masked_where(x > limit, x) for limit in (1, 100)]
    others += [np.ma.masked_invalid(np.log(x)), np.ma.masked_equal(x, 3), np.ma.array(x)]
    others += [np.ma.masked_less(made, 1), np.ma.masked_outside(x, 3, 1), made[1:], made[made > 1]]
    made[0], made[1] = np.ma.masked, 6
    made *= 2
    made /= x - 1
    return made, [(m, m.mask, m.count(), m.filled(0), m.compressed(), m[0]) for m in others]


def masked_arithmetic(m, x):
    return (
        *(m + 1, x - m, 0.5 * m, m / x, 1 / m, m // 2, m**2, m**0.5, m * m[::-1], m - m.mean()),
        *(x[0] + m, x[1] / m, x[1] ** m, x[1] < m, x[0] == m, m % 2, np.divide(m, x)),
        *(m > 1, x <= m, m == m[::-1], m != 2, (m > 0) & (m < 5), ~(m > 1), -m, abs(m), m.T),
        *(np.sqrt(m), np.log(m), np.exp(m), np.maximum(m, x), np.ma.log(m), np.ma.exp(m)),
        *(m[0, 1] * 2, m[0, 0] + 1, m[0, 1] is np.ma.masked, float(m.sum()), m.copy(), m.data),
    )


def masked_statistics(m):
    found = [m.count(), m.count(0), np.sum(m), m[:, 1].sum(), m[:, 1].mean(), m.argmax()]
    for axis in (None, 0):
        found += [m.sum(axis), m.mean(axis), m.min(axis), m.max(axis), (m > 6).any(axis)]
        found += [m.std(axis), m.var(axis, ddof=1)]
    return found, m[:, 1].std()


def gathering(a, t):
    gaps = [t[i] - t[i - 1] for i in range(1, len(t)) if t[i] > t[i - 1]]
    kept = [(r["key"], 2 * r["value"]) for r in a if r["key"]]
    none = [now for now in t if now > t[0] + 10**9]
    days = [t[0] + np.timedelta64(i, "D") for i in range(len(t))]
    return gaps, np.array(gaps), np.array(kept, a.dtype), np.array(none), days, a[0].item()


def late_masks(x):
    bare, either = np.ma.zeros(4), [np.ma.masked_less(x, limit) for limit in (-5, 0)]
    views = [one[1:] for one in (bare, *either)]
    for one in (bare, *either):
        one[x > 2] = np.ma.masked
    chosen = np.ma.where(x > 0, x, np.ma.masked)
    return bare, either, views, chosen, math.sqrt(chosen.max()), np.asarray(chosen)


CASES = [
    (gathering, pairs(20), stamps(20)),
    (late_masks, np.array([0.5, -1.0, 2.0, 3.0])),
    (masking, np.array([0.5, -1.0, 3.0, 0.0, 2.0])),
    (masked_arithmetic, readings(), np.array([1.0, 2.0, 0.0, -3.0])),
    (masked_arithmetic, np.ma.array(readings("f4").data, fill_value=3), np.arange(4)),
    (masked_statistics, readings()),
    (masked_statistics, readings("i2")),
    (masked_statistics, np.ma.array(readings("f4").data)),
    (fields, bodies(), 0.5),
    (rows, pairs(), bodies()),
    (loops, pairs(40)),
    (made_inside, np.array([0.5, -1.0, 2.0, 0.25])),
    (recarrays, pairs().view(np.recarray), np.array([1.0, -2.0])),
    (arithmetic, stamps(), np.datetime64("1970-01-09")),
    (conversions, stamps(), np.array([-3, 0, 70])),
    (orderings, stamps()),
    (sessions, stamps(40), HOUR),
]


@pytest.mark.parametrize("backend", ["reference", pytest.param("cpu", marks=pytest.mark.thorough)])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0].__name__)
def test_as_numpy_does(case, backend):
    check(*case, backend=backend)


def test_the_shape_of_a_selection_can_be_assigned():
    def f(x, places):
        found = x[places] + 1
        found.shape = -1
        return found

    check(f, np.arange(4.0), np.array([[3, 0], [1, 1]]))


def test_a_change_that_python_makes_to_records_is_not_lost():
    @nf.host
    def bump(a):
        a["key"] += 1

    def f(a):
        made = a.copy()
        bump(made)
        return made

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        agree(nf.jit(f), f, (pairs(),))


def test_code_without_source_sees_the_attributes_of_the_real_thing():
    f = eval("lambda m, a: (m.mask, m.fill_value, a.priority, setattr(a, 'priority', 2))")
    check(f, np.ma.array([1.0]), np.rec.fromarrays([[5, 6]], names="priority"))


def test_check_finds_them_equal():
    assert nf.check(lambda a, t: (a[::-1], t + HOUR), pairs(), stamps())


def test_views_of_records_stay_views():
    a = pairs()
    part, record = nf.jit(lambda a: (a[1::2], a[2]), strict=True, backend="reference")(a)
    part["key"], record["key"] = 8, 9
    assert a["key"].tolist() == [0, 8, 9, 8, 2, 8]
    nf.jit(one_record, strict=True, backend="reference")(a[2])
    assert a[2]["value"] == np.sin(2) + 9


def test_new_records_that_share_memory_are_left_to_python():
    def f(x):
        made = np.zeros(3, PAIR)
        made["value"] = x
        return made, made["value"]

    with pytest.raises(nf.CaptureError, match="together with a view"):
        nf.jit(f, strict=True)(1.0)


@pytest.mark.thorough
def test_native_calls_store_to_fields_that_are_not_aligned():
    fast = nf.jit(fields, strict=True)
    for _ in range(6):
        agree(fast, fields, (bodies(), 0.5))


def test_new_sizes_and_dates_need_no_new_code():
    def f(a, t, start):
        a["value"] += 1
        return (t - start)[a["key"] > 0]

    fast = nf.jit(f, strict=True)
    for n in (5, 6, 7, 8, 9, 9, 9, 9, 9):
        agree(fast, f, (pairs(n), stamps(n), np.datetime64(n, "D")))
    assert fast.cache_info().compiles == 2
