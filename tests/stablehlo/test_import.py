"""`from_stablehlo` as a function: transforms, dynamic shapes, other producers' text and errors."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import pytest
from jax import export, lax
from stablehlo.jax_programs import assert_close, lowered, on_xla, sample

import numfuse as nf
from numfuse.cli import main


def module(parameters, result, *lines):
    """A function of `%a`, `%b`, ... that returns `%r`."""
    named = ", ".join(f"%{name}: tensor<{t}>" for name, t in zip("abc", parameters, strict=False))
    body = "\n".join(lines)
    return (
        f"func.func @main({named}) -> tensor<{result}> {{\n{body}\nreturn %r : tensor<{result}> }}"
    )


def interpreted(text):
    return nf.jit(nf.from_stablehlo(text), backend="reference")


DOUBLE = module(["3xf32"], "3xf32", "%r = stablehlo.add %a, %a : tensor<3xf32>")


def loss(weights, images, labels):
    kernel, dense = weights
    x = lax.conv_general_dilated(
        images, kernel, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC")
    )
    x = lax.reduce_window(jax.nn.relu(x), -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    logits = x.reshape(len(x), -1) @ dense
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def test_a_training_step_gives_the_same_losses():
    optimiser = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-2))

    def step(weights, state, images, labels):
        value, gradient = jax.value_and_grad(loss)(weights, images, labels)
        updates, state = optimiser.update(gradient, state, weights)
        return optax.apply_updates(weights, updates), state, value

    weights = [sample((3, 3, 1, 4), "f4"), sample((36, 5), "f4")]
    batch = sample((8, 6, 6, 1), "f4"), np.arange(8, dtype="i4") % 5
    theirs = weights, optimiser.init(weights)
    ours = [np.asarray(leaf) for leaf in jax.tree.leaves(theirs)]
    imported = nf.from_stablehlo(jax.jit(step).lower(*theirs, *batch).as_text())
    losses = []
    for _ in range(20):
        *theirs, want = jax.jit(step)(*theirs, *batch)
        *ours, got = imported(*ours, *batch)
        assert got == pytest.approx(float(want), rel=1e-4)
        losses.append(got)
    assert losses[-1] < 0.7 * losses[0]


def mixed(x, i):
    def step(total, row):
        return jnp.tanh(total + row), total

    last, rows = lax.scan(step, x[0], x)
    pooled = lax.reduce_window(x, -np.inf, lax.max, (2, 2), (1, 1), "SAME")
    moved = x.at[i].set(x[:3] ** 2).at[i, 0].add(x[i[::-1], 1])
    parts = [rows, pooled, moved, jnp.sort(x, 0), jnp.cumsum(x, 1), lax.cumlogsumexp(x)]
    parts += [jax.nn.sigmoid(x * 900), lax.reduce_precision(x, 8, 7), jnp.linalg.qr(x)[0]]
    parts += [lax.cond(last[0] > 0, jnp.sin, jnp.exp, x), jnp.linalg.solve(x[:3], x.T).T]
    return sum((part * jnp.arange(12).reshape(4, 3)).sum() for part in parts) + last.prod()


def test_transforms_agree_with_those_of_jax():
    x, i = sample((4, 3)), np.array([2, 9, 0])
    many = sample((2, 4, 3), seed=1), np.array([[0, 1, 2], [-1, 7, 1]])
    imported = nf.from_stablehlo(lowered(mixed, x, i))
    slope = nf.jit(nf.value_and_grad(imported), backend="reference")
    assert_close(slope(x, i), on_xla(jax.value_and_grad(mixed), x, i))
    mapped = nf.jit(nf.vmap(imported), backend="reference")
    assert_close(mapped(*many), on_xla(jax.vmap(mixed), *many))


def test_familiar_regions_become_primitives():
    def program(x):
        total, _ = lax.scan(lambda total, row: (total + row, None), x[0], x)
        return jnp.argmax(x, 1), jnp.cumsum(x, 0), total

    x = sample((50, 40))
    text = nf.from_stablehlo(lowered(program, x)).lower(x).as_text("optimized").lower()
    assert "arg" in text and "accumulate" in text
    assert text.count("loop") == 1  # The scan, whose index needs no clamping.
    assert "min(" not in text


def test_it_is_a_function_like_any_other(tmp_path):
    double, x = nf.from_stablehlo(DOUBLE), sample(3, "f4")

    def program(x):
        for _ in range(3):
            x = double(x) + 1
        return x

    np.testing.assert_allclose(nf.jit(program, strict=True)(x), program(x))
    with nf.disable_jit():
        np.testing.assert_array_equal(double(x), 2 * x)
    double.lower(x).export_c(tmp_path, "twice")
    assert "arg0" in (tmp_path / "twice.h").read_text()


def test_results_share_no_memory():
    x = sample(3)
    first, second = interpreted(lowered(lambda x: (x, x), x))(x)
    assert not np.shares_memory(first, x) and not np.shares_memory(first, second)


def test_dynamic_batch_axes():
    def program(x):
        steps = x.reshape(-1) + jnp.arange(x.size)
        picked = x[:, jnp.array([2, 0])].at[0].set(7)
        last = lax.scan(lambda total, row: (total * row, total), x[0], x)
        return (
            steps,
            x[1:].sum(0),
            jnp.pad(x, 1),
            x.cumsum(0),
            picked,
            lax.top_k(x, 2),
            x.T @ x,
            last,
        )

    spec = jax.ShapeDtypeStruct((*export.symbolic_shape("batch"), 3), "f4")
    exported = export.export(jax.jit(program))(spec)
    for source in (exported.mlir_module(), exported.mlir_module_serialized):
        imported = nf.from_stablehlo(source)
        once = nf.jit(imported, backend="reference", dynamic_axes={"arg0": {0: "batch"}})
        for x in (sample((1, 3), "f4"), sample((5, 3), "f4")):
            want = [np.asarray(leaf) for leaf in jax.tree.leaves(exported.call(x))]
            assert_close(once(x), want)
            assert_close(nf.jit(imported, backend="reference")(x), want)
        assert once.cache_info().compiles == 1
        with pytest.raises(ValueError, match="Expected value >= 1"):
            once(x[:0])


def test_dynamic_sizes_must_agree():
    text = module(["?xf64"] * 2, "?xf64", "%r = stablehlo.add %a, %b : tensor<?xf64>")
    with pytest.raises(nf.CaptureError, match=r"(?s)stablehlo.add.*size of 2, but gets 3.*line 2"):
        interpreted(text)(sample(2), sample(3))
    axes = {"arg0": {0: "m"}, "arg1": {0: "n"}}
    with pytest.raises(ValueError, match="size of 2, but gets 3"):
        nf.jit(nf.from_stablehlo(text), backend="reference", dynamic_axes=axes)(
            sample(2), sample(3)
        )


@pytest.mark.parametrize(
    ("literal", "type", "want"),
    [
        ("[1.5, 0xFF80]", "2xbf16", np.array([1.5, -np.inf], ml_dtypes.bfloat16)),
        ('"0xC03F0040"', "2xbf16", np.array([1.5, 2], ml_dtypes.bfloat16)),
        (
            "[(1.0, -2.0), (0x7F800000, 0.5)]",
            "2xcomplex<f32>",
            np.array([1 - 2j, np.inf + 0.5j], "c8"),
        ),
        ("(1.0, 2.0)", "2x1xcomplex<f64>", np.full((2, 1), 1 + 2j)),
        ("true", "9xi1", np.ones(9, bool)),
        ("[18446744073709551615]", "1xui64", np.array([2**64 - 1], "u8")),
        ("", "0x2xf16", np.zeros((0, 2), "f2")),
    ],
)
def test_constants(literal, type, want):
    text = module([], type, f"%r = stablehlo.constant dense<{literal}> : tensor<{type}>")
    assert_close(interpreted(text)(), [want])


def test_resources_tuples_and_other_entries():
    text = """
    func.func @other(%a: tuple<tensor<2xf32>, tensor<i32>>) -> tuple<tensor<i32>, tensor<2xf32>> {
      %x = stablehlo.get_tuple_element %a[0] : (tuple<tensor<2xf32>, tensor<i32>>) -> tensor<2xf32>
      %n = stablehlo.get_tuple_element %a[1] : (tuple<tensor<2xf32>, tensor<i32>>) -> tensor<i32>
      %w = stablehlo.constant dense_resource<weights> : tensor<2xf32>
      %y = stablehlo.multiply %x, %w : tensor<2xf32>
      %r = stablehlo.tuple %n, %y : tuple<tensor<i32>, tensor<2xf32>>
      return %r : tuple<tensor<i32>, tensor<2xf32>>
    }
    {-# dialect_resources: { builtin: { weights: "0x040000000000803F00000040" } } #-}"""
    got = nf.from_stablehlo(text, entry="other")(np.array([3, 4], "f4"), 5)
    assert_close(got, [np.int32(5), np.array([3, 8], "f4")])
    with pytest.raises(ValueError, match="no function @main: it has @other"):
        nf.from_stablehlo(text)


def test_total_order():
    line = "%r = stablehlo.compare LT, %a, %b, TOTALORDER"
    line += " : (tensor<7xf32>, tensor<7xf32>) -> tensor<7xi1>"
    less = interpreted(module(["7xf32"] * 2, "7xi1", line))
    rising = np.array([-np.nan, -np.inf, -1, -0.0, 0.0, 1, np.inf, np.nan], "f4")
    assert less(rising[:-1], rising[1:]).all()
    assert not less(rising[1:], rising[:-1]).any()


def test_integer_powers():
    text = module(["6xi32"] * 2, "6xi32", "%r = stablehlo.power %a, %b : tensor<6xi32>")
    got = interpreted(text)(np.int32([2, 1, -1, -1, 0, -3]), np.int32([-1, -5, -5, -4, 0, 3]))
    assert got.tolist() == [0, 1, -1, 1, 1, -27]


def test_any_comparator_sorts():
    text = module(
        ["9xf64"],
        "9xf64",
        '%r = "stablehlo.sort"(%a) ({ ^bb0(%x: tensor<f64>, %y: tensor<f64>):',
        "%gap = stablehlo.subtract %x, %y : tensor<f64>",
        "%zero = stablehlo.constant dense<0.0> : tensor<f64>",
        "%before = stablehlo.compare GT, %gap, %zero : (tensor<f64>, tensor<f64>) -> tensor<i1>",
        "stablehlo.return %before : tensor<i1> }) : (tensor<9xf64>) -> tensor<9xf64>",
    )
    x = np.round(sample(9) * 2)
    np.testing.assert_array_equal(interpreted(text)(x), np.sort(x)[::-1])


def test_batch_normalisation():
    big, small = "tensor<4x3xf64>", "tensor<3xf64>"
    settings = "{epsilon = 0.5 : f32, feature_index = 1 : i64}"
    text = f"""func.func @main(%x: {big}, %scale: {small}, %g: {big}) -> ({big}, {big}, {small}) {{
      %y:3 = "stablehlo.batch_norm_training"(%x, %scale, %scale) {settings}
        : ({big}, {small}, {small}) -> ({big}, {small}, {small})
      %d:3 = "stablehlo.batch_norm_grad"(%x, %scale, %y#1, %y#2, %g) {settings}
        : ({big}, {small}, {small}, {small}, {big}) -> ({big}, {small}, {small})
      return %y#0, %d#0, %d#1 : {big}, {big}, {small} }}"""

    def expected(x, scale, cotangent):
        y, pull = jax.vjp(
            lambda x, s: (x - x.mean(0)) / (x.var(0) + 0.5) ** 0.5 * s + scale, x, scale
        )
        return y, pull(cotangent)

    args = sample((4, 3)), sample(3, seed=1), sample((4, 3), seed=2)
    assert_close(interpreted(text)(*args), on_xla(expected, *args))


def test_a_composite_runs_its_decomposition():
    x = sample(3)
    text = lowered(lax.composite(lambda x: x * x + 1, "user.thing"), x)
    assert "stablehlo.composite" in text
    assert_close(interpreted(text)(x), [x * x + 1])


@pytest.mark.parametrize(
    ("line", "kind", "message"),
    [
        ("%r = stablehlo.add %a : tensor<3xf32>", ValueError, "malformed StableHLO at line 2"),
        ("%r = stablehlo.not %a : tensor<3xf32>", ValueError, "line 2.*stablehlo.not"),
        (
            "%r = stablehlo.custom_call @mystery(%a) : (tensor<3xf32>) -> tensor<3xf32>",
            nf.CaptureError,
            "(?s)`stablehlo.custom_call @mystery` is not supported.*line 2, in @main",
        ),
        (
            "%r = stablehlo.negate %a : tensor<3xf32>\n"
            '%i = stablehlo.replica_id : tensor<ui32> loc("m.py":7:1)',
            nf.CaptureError,
            '(?s)`stablehlo.replica_id` is not supported.*"m.py", line 7',
        ),
        (
            "%r = stablehlo.negate %a : tensor<3xf32>\n"
            "%c = stablehlo.constant dense<1> : tensor<i4>",
            nf.CaptureError,
            "(?s)`tensor<i4>` is not supported.*line 3",
        ),
        (
            "%r = stablehlo.constant sparse<[[0]], [1.0]> : tensor<3xf32>",
            nf.CaptureError,
            "(?s)only `dense`.*line 2",
        ),
        ("%r = call @main(%a) : (tensor<3xf32>) -> tensor<3xf32>", nf.CaptureError, "recursive"),
    ],
)
def test_bad_modules(line, kind, message):
    with pytest.raises(kind, match=message):
        nf.from_stablehlo(module(["3xf32"], "3xf32", line))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], r"takes 1 arguments \(tensor<3xf32>\), but was given 0"),
        ([np.zeros(3)], "`arg0` of @main must be tensor<3xf32>, not float64"),
        ([np.zeros(4, "f4")], r"not float32 of shape \(4,\)"),
        ([1.0], "not a Python float"),
        (["text"], "not a str"),
        ([jax.ShapeDtypeStruct((3,), "f4")], "`np.asarray` converts one of JAX's"),
    ],
)
def test_bad_arguments(args, message):
    with pytest.raises(TypeError, match=message):
        nf.from_stablehlo(DOUBLE)(*args)


def test_a_missing_extra_names_the_install_command():
    code = "import sys; sys.modules['jax'] = None; import numfuse; numfuse.from_stablehlo('')"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "needs jax: run `pip install '.[xla]'`" in done.stderr


def test_the_run_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.mlir").write_text(DOUBLE)
    (tmp_path / "bad.mlir").write_text("\nnonsense")
    np.save("x.npy", np.float32([1, 2, 3]))
    np.save("wide.npy", np.ones(3))
    assert main(["run", "model.mlir", "x.npy"]) == 0
    assert capsys.readouterr().out == "result0: float32[3]\n[2. 4. 6.]\n"
    assert main(["run", "model.mlir", "x.npy", "-o", "y.npy"]) == 0
    assert main(["run", "model.mlir", "y.npy", "-o", "z.npz", "--backend", "reference"]) == 0
    with np.load("z.npz") as saved:
        assert saved["result0"].tolist() == [4, 8, 12]
    for arguments, message in [
        (["model.mlir", "wide.npy"], "must be tensor<3xf32>, not float64"),
        (["model.mlir", "absent.npy"], "absent.npy: No such file"),
        (["model.mlir", "bad.mlir"], "bad.mlir is not a .npy file"),
        (["bad.mlir"], "line 2 of bad.mlir"),
    ]:
        assert main(["run", *arguments]) == 2
        assert message in capsys.readouterr().err


def test_the_run_command_reads_the_bfloat16_that_it_writes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.mlir").write_text(DOUBLE.replace("f32", "bf16"))
    np.save("x.npy", np.array([1, 2, 3], ml_dtypes.bfloat16))
    for _ in range(2):
        assert main(["run", "model.mlir", "x.npy", "-o", "x.npy", "--backend", "reference"]) == 0
    assert np.load("x.npy").view(ml_dtypes.bfloat16).tolist() == [4, 8, 12]
