"""Products write where their results are wanted, and those that feed each other run in tiles."""

import functools

import numpy as np
import pytest
from backends.cpu.inspection import loops, normal

from numfuse.backends.codegen.tile_planning import plan_tiles
from numfuse.backends.cpu.backend import CPU
from numfuse.loops.passes.tiling import producer_consumer
from numfuse.loops.pipeline import lower


def merged(heads):
    return heads.transpose(1, 0, 2).reshape(heads.shape[1], -1)


def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def attention(q, k, v):
    return softmax(q @ np.swapaxes(k, -1, -2) / 4) @ v


@pytest.mark.parametrize("rows, columns", [(37, 21), (3, 70), (70, 3)])
def test_products_write_into_the_array_that_joins_them(rows, columns):
    def joined(a, b, c, d):
        turned = (c.transpose(0, 2, 1) @ d.transpose(0, 2, 1)).transpose(0, 2, 1)
        return np.concatenate([merged(a @ b), merged(turned)], axis=1)

    a, b = normal(3, rows, 40), normal(3, 40, columns)
    assert "kernel" not in loops(joined, a, b, normal(*b.shape), normal(*a.shape), exact=False)


def test_a_product_is_not_put_off_past_a_write_to_its_operand():
    def overwritten(a, b, out):
        product = a @ b
        a[1:] = 0
        out[:, 2:22] = product

    loops(overwritten, normal(30, 40), normal(40, 20), normal(30, 25), exact=False)


def test_a_product_is_not_written_over_its_own_operand():
    def in_place(a, b):
        a[:, :20] = a @ b

    loops(in_place, normal(30, 400), normal(400, 20), exact=False)


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(producer_consumer, "_TILE_BYTES", 1 << 16)
    monkeypatch.setattr(producer_consumer, "_TILE_ROWS", 8)

    class Uncached(CPU):
        def _lower(self, graph):
            tile = functools.partial(producer_consumer.tile_products, threads=2)
            planning = functools.partial(plan_tiles, target=self.target)
            return lower(graph, [("tile_products", tile), ("plan_tiles", planning)])

    return Uncached()


@pytest.mark.parametrize(
    "batch, length", [((12,), 80), ((3, 4), 80), ((2, 1), 256), ((), 256), ((7,), 100)]
)
def test_attention_holds_a_part_of_its_scores(small_parts, batch, length):
    q, k, v = (normal(*batch, length, 16) for _ in "qkv")
    text = loops(attention, q, k, v, exact=False, backend=small_parts)
    assert "tiles" in text
    assert f"[{np.prod(batch, dtype=int) * length * length}]" not in text


def test_parts_keep_their_epilogues_and_other_results(small_parts):
    def layer(q, k, v, bias):
        scores = np.tanh(q @ k + bias)
        peak = scores.max(axis=-1, keepdims=True)
        return merged(np.exp(scores - peak) @ v), peak

    arguments = normal(12, 80, 16), normal(12, 16, 80), normal(12, 80, 16), normal(12, 80, 80)
    assert "tiles" in loops(layer, *arguments, exact=False, backend=small_parts)


def test_rows_that_read_each_other_are_not_cut(small_parts):
    def mixed(q, k, v):
        scores = q @ k
        return (scores + scores[::-1]) @ v, v.T @ np.tanh(v @ k)

    text = loops(
        mixed, normal(256, 16), normal(16, 256), normal(256, 16), backend=small_parts, exact=False
    )
    assert "tiles" not in text
