"""The examples that train and fit, at sizes that need no download and little time."""

import json
import re
import runpy
from pathlib import Path

import char_rnn
import fit_simulation
import mnist
import numpy as np
import pytest
import resnet
from matplotlib.image import imread

import numfuse as nf


def test_the_manual_s_first_program_learns(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs" / "networks.md").read_text("utf-8")
    (tmp_path / "first.py").write_text(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1])
    monkeypatch.chdir(tmp_path)
    names = runpy.run_path("first.py")
    assert names["loss"] < 0.05
    assert names["step"].cache_info().compiles == 1


@pytest.mark.thorough
def test_the_cnn_reads_95_percent_of_held_out_digits(tmp_path, capsys):
    picture, weights = tmp_path / "mnist.png", tmp_path / "cnn.safetensors"
    assert mnist.main(["--epochs", "3", "--output", str(picture), "--weights", str(weights)]) == 0
    assert imread(picture).std() > 0

    # Plain NumPy, from the saved weights, must find the accuracy that the example reports.
    model = nf.nn.load(weights, like=mnist.cnn(nf.random.key(0)))
    images, labels = (array[-mnist.HELD_OUT :] for array in mnist.load_digits())
    guesses = np.concatenate([model(part).argmax(-1) for part in np.split(images, 10)])
    reported = float(capsys.readouterr().out.partition("%")[0])
    assert reported == pytest.approx(100 * np.mean(guesses == labels), abs=0.11)
    assert reported >= 95


def test_the_rnn_learns_a_sentence_by_heart(tmp_path, capsys):
    sentence = "the quick brown fox jumps over the lazy dog. "
    (tmp_path / "text").write_text(sentence * 9)
    arguments = ["--text", str(tmp_path / "text"), "--output", str(tmp_path / "rnn.png")]
    assert char_rnn.main([*arguments, "--steps", "30"]) == 0
    assert sentence * 2 in capsys.readouterr().out


def test_scipy_recovers_the_simulation_s_parameters(tmp_path, capsys):
    assert fit_simulation.main(["--output", str(tmp_path / "fit.png")]) == 0
    fitted = [float(line.split()[2]) for line in capsys.readouterr().out.splitlines()[1:4]]
    np.testing.assert_allclose(fitted, fit_simulation.TRUE, rtol=0.03)


def test_a_narrow_resnet_matches_numpy(tmp_path, monkeypatch, capsys):
    """With the published file's names and layouts, and random weights."""
    layers = [("conv1", "bn1", (8, 3, 7, 7))]
    for name in (f"layer{stage}.{number}" for stage in range(1, 5) for number in range(2)):
        layers += [(f"{name}.conv{at}", f"{name}.bn{at}", (8, 8, 3, 3)) for at in (1, 2)]
        layers += [(f"{name}.downsample.0", f"{name}.downsample.1", (8, 8, 1, 1))]
    random = np.random.default_rng(0)
    weights = {"fc.weight": random.normal(size=(6, 8)), "fc.bias": np.zeros(6)}
    for conv, norm, shape in layers:
        weights[f"{conv}.weight"] = random.normal(size=shape) / np.sqrt(np.prod(shape[1:]))
        for part in ("weight", "bias", "running_mean", "running_var"):
            weights[f"{norm}.{part}"] = random.uniform(0.2, 1, 8)
    nf.nn.save(tmp_path / "model.safetensors", nf.tree.map(np.float32, weights))
    names = {number: f"class{number}, a synonym" for number in range(6)}
    (tmp_path / "config.json").write_text(json.dumps({"id2label": names}))
    monkeypatch.setattr(resnet, "hf_hub_download", lambda model, file: str(tmp_path / file))

    assert resnet.main(["--output", str(tmp_path / "resnet.png")]) == 0
    weights, image = resnet.load_weights(), resnet.load_image(resnet.SAMPLE)
    with nf.disable_jit():
        want = resnet.resnet(weights, image)
    np.testing.assert_allclose(resnet.resnet(weights, image), want, 1e-4, 1e-4, strict=True)
    assert f": class{want.argmax()} " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("main", "arguments", "message"),
    [
        (mnist.main, ["--epochs", "0"], "at least 1"),
        (mnist.main, ["--weights", "no/such/file"], "there is no folder"),
        (char_rnn.main, ["--text", "no/such/file"], "could not read"),
        (resnet.main, [__file__], "could not load"),
    ],
)
def test_a_wrong_command_line_is_explained(capsys, main, arguments, message):
    with pytest.raises(SystemExit, match=r"[12]"):
        main(arguments)
    assert message in capsys.readouterr().err
