"""The simulated GPU notices the faults that a wrong schedule would have."""

import numpy as np
import pytest

import numfuse as nf
from numfuse.backends.cuda.schedules import walks
from numfuse.backends.cuda.thread import Thread

X = np.arange(37.0 * 70, dtype=np.float32).reshape(37, 70)


def forget_barriers(monkeypatch):
    monkeypatch.setattr(Thread, "wait", lambda self, team=0: None)


def wait_in_some_threads(monkeypatch):
    def wait(self, team=0, wait=Thread.wait):
        with self.builder.if_then(self.rank < 64):
            wait(self)

    monkeypatch.setattr(Thread, "wait", wait)


def run_over(monkeypatch):
    monkeypatch.setattr(walks, "widest", lambda nest, axis: 1)
    monkeypatch.setattr(walks, "lengths", lambda nest, axes: [nest.sizes[at] + 1 for at in axes])


def misalign(monkeypatch):
    monkeypatch.setattr(walks, "widest", lambda nest, axis: 4)


@pytest.mark.parametrize(
    ("spoil", "function", "message"),
    [
        (forget_barriers, lambda x: x.T.copy(), "a race"),
        (forget_barriers, lambda x: x.sum(0), "a race"),
        (wait_in_some_threads, lambda x: x.T.copy(), "never reach|a race"),
        (run_over, lambda x: x[:, 0] + x[:, 1], "out of bounds"),
        (misalign, lambda x: x[1:, 1:] + 1, "misaligned"),
    ],
)
def test_a_spoilt_schedule_is_caught(gpu, device, monkeypatch, spoil, function, message):
    spoil(monkeypatch)
    with pytest.raises(RuntimeError, match="CUDA_ERROR_ILLEGAL_ADDRESS"):
        nf.jit(function, backend=gpu)(X)
    with pytest.raises(Exception, match=message):
        raise device.faults.pop()
