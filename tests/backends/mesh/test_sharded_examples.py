"""The sharded examples, at small sizes."""

import re
from pathlib import Path

import pytest
import sharded_heat
import sharded_mnist
import sharded_transformer
from backends.mesh.test_engines import on_ranks


def test_the_plate_cools_as_the_exact_answer_says(capsys):
    assert sharded_heat.main(["--size", "31", "--steps", "200"]) == 0
    assert capsys.readouterr().out.count("halo exchange over 'rows': 248 bytes") == 2


@pytest.mark.thorough
def test_the_plate_under_mpi():
    status, output = on_ranks(2, Path(sharded_heat.__file__), "--engine", "mpi", "--size", "101")
    assert (status, output.count("of the heat is left")) == (0, 1), output


@pytest.mark.thorough
def test_the_transformer_block_needs_two_all_reduces(capsys):
    assert sharded_transformer.main(["--heads", "4", "--length", "16"]) == 0
    assert re.findall(r"  (.*) over 'model'", capsys.readouterr().out) == ["all-reduce"] * 2


@pytest.mark.thorough
def test_data_parallel_training_learns_what_one_rank_does(capsys):
    accuracies = []
    for count in "13":
        assert sharded_mnist.main(["--epochs", "1", "--ranks", count]) == 0
        accuracies.append(float(re.findall(r"accuracy ([\d.]+)%", capsys.readouterr().out)[-1]))
    assert accuracies[0] > 85
    assert accuracies[1] == pytest.approx(accuracies[0], abs=1)
