"""The examples, at sizes that need no download and little time."""

import json
import string

import fit_epidemic
import fluid
import gpt2
import numpy as np
import pytest
from matplotlib.image import imread
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models

import numfuse as nf

LETTERS = string.ascii_lowercase + " "
WIDTH, CONTEXT = 24, 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A tiny random model in the files and under the names that the real ones use."""
    random = np.random.default_rng(0)
    layers = {"ln_1": (WIDTH,), "attn.c_attn": (WIDTH, 3 * WIDTH), "attn.c_proj": (WIDTH, WIDTH)}
    layers |= {"ln_2": (WIDTH,), "mlp.c_fc": (WIDTH, 4 * WIDTH), "mlp.c_proj": (4 * WIDTH, WIDTH)}
    layers = {f"h.{block}.{name}": shape for block in range(2) for name, shape in layers.items()}
    shapes = {"wte.weight": (len(LETTERS), WIDTH), "wpe.weight": (CONTEXT, WIDTH)}
    for name, shape in (layers | {"ln_f": (WIDTH,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    weights = {
        f"transformer.{name}": random.standard_normal(shape, np.float32)
        * (0.1 if name.endswith("bias") else 0.5)
        for name, shape in shapes.items()
    }
    save_file(weights, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"n_layer": 2, "n_head": 3}))
    vocabulary = {letter: number for number, letter in enumerate(LETTERS)}
    Tokenizer(models.BPE(vocabulary, [])).save(str(tmp_path / "tokenizer.json"))
    monkeypatch.setattr(gpt2, "hf_hub_download", lambda model, file: str(tmp_path / file))


def test_gpt2_s_cache_gives_numpy_s_logits_and_compiles_once_for_all_lengths(hub):
    model, _ = gpt2.load(gpt2.MODELS[0])
    tokens = np.random.default_rng(1).integers(len(LETTERS), size=CONTEXT)
    caches, plain_caches = gpt2.empty_caches(model), gpt2.empty_caches(model)
    with nf.disable_jit():
        want = gpt2.forward(model, tokens, plain_caches, 0)

    start = 0
    for piece in np.split(tokens, [7, 8, 9, 11, 30, 39]):
        got = gpt2.forward(model, piece.copy(), caches, start)
        np.testing.assert_allclose(got, want[start : start + len(piece)], atol=1e-4, strict=True)
        start += len(piece)
    np.testing.assert_allclose(caches, plain_caches, atol=1e-4)
    with pytest.raises(ValueError, match="broadcast"):  # Past the end of the context.
        gpt2.forward(model, tokens[:3].copy(), caches, CONTEXT - 2)
    assert gpt2.forward.cache_info().compiles == 1


def test_gpt2_writes_the_same_text_as_numpy(hub, capsys):
    assert gpt2.main(["once upon a time", "--tokens", "24"]) == 0
    text, *_, verdict = capsys.readouterr().out.splitlines()
    assert len(set(text.split()[-24:])) > 2, "a text that repeats one letter proves little"
    assert verdict == "The two texts are the same."


@pytest.mark.parametrize(
    ("main", "arguments", "message"),
    [
        (gpt2.main, [""], "the prompt is empty"),
        (gpt2.main, ["a", "--tokens", "0"], "at least 1"),
        (gpt2.main, ["abc", "--tokens", "38"], "limit of 40"),
        (fluid.main, ["--height", "2"], "at least 8"),
        (fluid.main, ["--output", "no/such/fluid.png"], "there is no folder"),
    ],
)
def test_a_wrong_command_line_is_explained(hub, capsys, main, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert message in capsys.readouterr().err


def test_the_fluid_matches_numpy_and_its_picture_shows_heat_rising(tmp_path, capsys):
    path = tmp_path / "plumes.png"
    assert fluid.main(["--height", "24", "--steps", "120", "--output", str(path)]) == 0
    assert "the same, bit for bit" in capsys.readouterr().out
    assert fluid.simulate.cache_info().compiles == 1

    fluid.save_picture(fluid.still_fluid(24), tmp_path / "still.png")
    before, after = (imread(file)[:300, :, 0].mean() for file in (tmp_path / "still.png", path))
    assert after > 2 * before  # The red in the upper half.


@pytest.mark.thorough
def test_scipy_recovers_the_epidemic_within_its_error_bars(tmp_path, capsys):
    assert fit_epidemic.main(["--output", str(tmp_path / "fit.png")]) == 0
    rows = [line.split()[-3:] for line in capsys.readouterr().out.splitlines()[1:5]]
    fitted, errors, true = np.array(rows, float).T
    assert np.all(abs(fitted - true) < 3 * errors) and np.all(errors < 0.2 * true)
