"""The IREE back end's promises, options and files."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from harness import agree, assert_same, check
from iree import runtime

import numfuse as nf
from numfuse.backends import IREE, Unsupported

X = np.arange(6.0).reshape(2, 3)


def layer(x, weights):
    return np.maximum(x @ weights, 1).sum(1)


def test_arguments_are_written_back_and_bad_indexes_raise():
    def bump(x, at):
        x[at] += 2.0**-40
        return x[at, 0]

    fast = check(bump, X, np.array([1, -2]), backends=["iree"], exact=True)
    agree(fast, bump, X, np.array([0, 2]))


def test_device_arrays():
    def step(state, x):
        x += 1
        return state * 2 + x, x.sum()

    backend = IREE(driver="local-task")
    fast, (state, x) = nf.jit(step, backend=backend), nf.device_put((X, X.copy()), backend)
    first, want, plain = state, X, X.copy()
    for _ in range(3):
        state, total = fast(state, x)
        want, wanted = step(want, plain)
    assert isinstance(state, nf.DeviceArray)
    got = [np.asarray(state), np.from_dlpack(x), total, np.asarray(first)]
    assert_same(got, [want, plain, wanted, X])
    assert_same(np.asarray(backend.put(x)), plain)


def test_a_saved_module_runs_without_numfuse(tmp_path):
    fast = nf.jit(layer, dynamic_axes={"x": {0: "batch"}})
    file = fast.lower(X, X.T).export_vmfb(tmp_path / "layer.vmfb")
    module = runtime.load_vm_flatbuffer(file.read_bytes(), driver="local-sync")
    for x in (X, np.ones((5, 3))):
        np.testing.assert_allclose(module.main(x, X.T.copy()).to_host(), layer(x, X.T))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("target", "flag", "format"),
    [
        ("cuda", "--iree-cuda-target=sm_80", b"cuda-nvptx-fb"),
        ("vulkan", "--iree-vulkan-target=ampere", b"vulkan-spirv-fb"),
    ],
)
def test_other_targets_compile_without_their_devices(target, flag, format, tmp_path):
    fast = nf.jit(layer, backend=IREE(target, flags=[flag]))
    assert format in fast.lower(X, X.T).export_vmfb(tmp_path / "layer.vmfb").read_bytes()


def test_the_linalg_stage():
    text = nf.jit(layer).lower(X, X.T).as_text("linalg")
    assert "linalg.matmul" in text
    assert "2x3xf64" in text


@pytest.mark.thorough
def test_powers_are_exact_where_they_can_be():
    x, y = np.meshgrid([2.0, -3.0, 10.0, 0.25, 49.0, 2.0**-70], np.arange(-1.0, 10.0))
    y[0] = 0.5
    x[0] = np.arange(6.0) ** 2
    check(lambda x, y: x**y, x, y, backends=["iree"], exact=True)


@pytest.mark.thorough
def test_long_sums_stay_accurate():
    check(lambda x: (x.sum(), x.sum(0)), np.full((300_001, 2), 0.1, "f4")[:, :1], backends=["iree"])


def drain(x, n):
    rows, totals = np.exp(x), np.exp(x[0])
    for at in range(n):
        totals[0] += rows[-1, at]
        rows[-1, at] = 0
    return totals + 1, rows + 1


@pytest.mark.thorough
def test_a_read_stays_before_a_write_in_place():
    check(drain, X, 3, backends=["iree"])


def changed_copies(a, b, c, d, n):
    first, second, base, total = b.copy(), c.copy().reshape(2, 2), np.exp(d), np.zeros(4)
    first[n], second[0, n - 1] = 7, 9
    for at in range(n):
        inner, zeros = base.copy(), np.zeros(4)
        inner[at], zeros[at] = 0, 1
        total += inner + zeros
    return np.sort(a), first, b.copy(), second, total


def test_a_write_changes_neither_an_argument_nor_what_a_loop_reads():
    arrays = [np.array([3, 1, 2, 4], dtype) for dtype in ("i8", "f8", "u1", "f8")]
    resident = nf.device_put(arrays, "iree")
    got = nf.jit(changed_copies, backend="iree")(*resident, 2)
    assert_same(tuple(map(np.asarray, got)), changed_copies(*arrays, 2))
    assert_same(list(map(np.asarray, resident)), arrays)


def test_a_host_call_is_refused_at_its_line():
    def noisy(x):
        print(x)

    with pytest.raises(Unsupported, match=r"(?s)IREE cannot run `print`.*print\(x\)"):
        nf.jit(noisy, backend="iree")(X)


def test_wrong_options():
    with pytest.raises(ValueError, match="unknown IREE target 'abacus': use one of llvm-cpu"):
        IREE("abacus")
    with pytest.raises(ValueError, match=r"no device 'abacus'.*local-sync"):
        nf.device_put(X, IREE(driver="abacus"))
    with pytest.raises(ValueError, match="--no-such-flag"):
        nf.jit(layer, backend=IREE(flags=["--no-such-flag"]))(X, X.T)


def test_it_survives_pickling():
    backend = pickle.loads(pickle.dumps(IREE("vulkan", flags=["--iree-vulkan-target=ampere"])))
    assert (backend.driver, backend.flags) == ("vulkan", ("--iree-vulkan-target=ampere",))


def test_a_missing_extra_names_the_install_command():
    code = "import sys; sys.modules['iree'] = None; import numfuse as nf; "
    code += "nf.jit(abs, backend='iree')(1.0)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "run `pip install '.[iree]'`" in done.stderr
