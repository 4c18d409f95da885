"""A recurrent network learns to write, one character at a time.

    python examples/char_rnn.py --text book.txt --output char_rnn.png

The loop over time is an ordinary `for`. It is compiled as a loop, and differentiated as one.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from matplotlib.figure import Figure
from tqdm import trange

import numfuse as nf
from numfuse import nn

BATCH, LENGTH, FEATURES, HIDDEN = 32, 64, 32, 192


@dataclass
class Writer:
    """A gated recurrent unit between an embedding and a classifier."""

    embed: nn.Embedding
    from_input: nn.Dense
    from_hidden: nn.Dense
    predict: nn.Dense

    def advance(self, hidden: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        reset, keep, proposal = np.split(inputs, 3, axis=-1)
        own_reset, own_keep, own_proposal = np.split(self.from_hidden(hidden), 3, axis=-1)
        proposal = np.tanh(proposal + nn.sigmoid(reset + own_reset) * own_proposal)
        return proposal + nn.sigmoid(keep + own_keep) * (hidden - proposal)


def new_writer(key: np.ndarray, letters: int) -> Writer:
    keys = nf.random.split(key, 4)
    return Writer(
        nn.Embedding.init(keys[0], letters, FEATURES),
        nn.Dense.init(keys[1], FEATURES, 3 * HIDDEN),
        nn.Dense.init(keys[2], HIDDEN, 3 * HIDDEN),
        nn.Dense.init(keys[3], HIDDEN, letters),
    )


def mean_loss(model: Writer, passages: np.ndarray) -> np.float32:
    """How well each character of `passages`, of shape (time, batch), predicts the next."""
    inputs = model.from_input(model.embed(passages[:-1]))
    hidden = np.zeros((BATCH, HIDDEN), np.float32)
    history = np.empty((len(inputs), BATCH, HIDDEN), np.float32)
    for time in range(len(inputs)):
        hidden = model.advance(hidden, inputs[time])
        history[time] = hidden
    return nn.cross_entropy(model.predict(history), passages[1:]).mean()


def train(model: Writer, text: np.ndarray, steps: int) -> tuple[Writer, list[float]]:
    optimiser = nf.optim.chain(
        nf.optim.clip_by_global_norm(1.0),
        nf.optim.adam(nf.optim.cosine_decay_schedule(1e-2, steps, alpha=0.05)),
    )

    @nf.jit
    def step(model, state, number):
        key = nf.random.fold_in(nf.random.key(1), number)
        starts = nf.random.randint(key, BATCH, 0, len(text) - LENGTH)
        passages = text[starts + np.arange(LENGTH + 1)[:, None]]
        loss, grads = nf.value_and_grad(mean_loss)(model, passages)
        updates, state = optimiser.update(grads, state)
        return nf.optim.apply_updates(model, updates), state, loss

    state, losses = optimiser.init(model), []
    for number in (bar := trange(steps, unit="step")):
        model, state, loss = step(model, state, number)
        losses.append(float(loss))
        bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
    return model, losses


@nf.jit
def write(model: Writer, key: np.ndarray, first: int, count: int, temperature: float):
    """Sample `count` characters, each fed back in to get the next."""
    written = np.full(count, first)
    hidden = np.zeros(HIDDEN, np.float32)
    for time in range(1, count):
        hidden = model.advance(hidden, model.from_input(model.embed(written[time - 1])))
        logits = model.predict(hidden) / temperature
        written[time] = nf.random.categorical(nf.random.fold_in(key, time), logits)
    return written


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="UTF-8 to learn from (default: Python's help)")
    parser.add_argument("--steps", type=int, default=800, help="default: %(default)s")
    parser.add_argument("--output", type=Path, default="char_rnn.png", help="default: %(default)s")
    options = parser.parse_args(arguments)
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    if not options.output.parent.is_dir():
        parser.error(f"there is no folder {options.output.parent}")
    try:
        text = options.text.read_text("utf-8") if options.text else "\n".join(topics.values())
    except (OSError, UnicodeError) as error:
        parser.exit(1, f"could not read {options.text}: {error}\n")
    text = " ".join(text.split())
    if len(text) <= LENGTH:
        parser.error(f"the text must be longer than {LENGTH} characters")

    letters, codes = np.unique(list(text), return_inverse=True)
    model, losses = train(new_writer(nf.random.key(0), len(letters)), codes, options.steps)
    print("".join(letters[write(model, nf.random.key(2), int(codes[0]), 400, 0.6)]))

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(np.array(losses) / np.log(2))
    axes.set(xlabel="step", ylabel="training loss (bits per character)")
    figure.savefig(options.output)
    print(f"Wrote {options.output}")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
