"""Train the model of mnist.py, export it, and classify digits from a short C program.

    python examples/export_mnist.py --output digits

It needs a C compiler to build classify.c, though not to export.
"""

import argparse
import shlex
import subprocess
from pathlib import Path

import mnist
import numpy as np

import numfuse as nf
from numfuse import nn


def export(model: nn.Chain, folder: Path) -> None:
    @nf.jit
    def classify(image):
        """The digit in an image of 28 x 28 grey levels, white on black, and its probability."""
        chances = nn.softmax(model(image[..., None] / np.float32(255)))
        return {"digit": chances.argmax(), "probability": chances.max()}

    classify.lower(nf.ArraySpec((28, 28), np.uint8)).export_c(folder, "digits")


def build(folder: Path) -> Path:
    program, source = folder / "classify", Path(__file__).with_name("classify.c")
    command = [
        "cc",
        "-o",
        str(program),
        f"-I{folder}",
        str(source),
        str(folder / "digits.o"),
        "-lm",
    ]
    print(shlex.join(command))
    subprocess.run(command, check=True)
    return program.resolve()


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=mnist.MODELS, default="mlp", help="default: %(default)s")
    parser.add_argument("--epochs", type=int, default=5, help="default: %(default)s")
    parser.add_argument("--output", type=Path, default="digits", help="default: %(default)s")
    options = parser.parse_args(arguments)
    if options.epochs < 1:
        parser.error("--epochs must be at least 1")
    try:
        images, labels = mnist.load_digits()
        model = mnist.MODELS[options.model](nf.random.key(1))
        _, accuracies = mnist.train(model, images, labels, options.epochs)
        export(model, options.output)
        program = build(options.output)
    except (OSError, subprocess.CalledProcessError) as error:
        parser.exit(1, f"{error}\n")

    held_out = options.output / "held_out.bytes"
    np.rint(images[-mnist.HELD_OUT :] * 255).astype(np.uint8).tofile(held_out)
    print(f"{program} < {held_out}")
    printed = subprocess.check_output([program], input=held_out.read_bytes())
    guesses = np.loadtxt(printed.splitlines())[:, 0]
    accuracy = np.mean(guesses == labels[-mnist.HELD_OUT :])
    print(
        f"C reads {accuracy:.1%} of the held-out digits correctly, and Python {accuracies[-1]:.1%}."
    )
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
