"""Train on handwritten digits, with each batch split across ranks.

    python examples/sharded_mnist.py --ranks 2
    mpiexec -n 2 python examples/sharded_mnist.py --engine mpi

The step is that of mnist.py, unchanged. Each rank keeps a copy of the model, and the ranks add up
their gradients.
"""

import argparse

import mnist
import numpy as np
import ranks

import numfuse as nf


def parallel_step(optimiser, mesh: nf.Mesh, backend: str = "cpu"):
    copied, split = nf.P(), nf.P(mesh.axis_names)
    specs = copied, copied, split, split
    return nf.jit(mnist.make_step(optimiser), mesh=mesh, in_shardings=specs, backend=backend)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=mnist.MODELS, default="mlp", help="default: %(default)s")
    parser.add_argument("--epochs", type=int, default=5, help="default: %(default)s")
    ranks.add_options(parser)
    options = parser.parse_args(arguments)
    mesh, backend, say = ranks.chosen(parser, options, "data")
    try:
        images, labels = mnist.load_digits()
    except FileNotFoundError as error:
        parser.error(str(error))

    count, optimiser = len(labels) - mnist.HELD_OUT, nf.optim.adamw(2e-3)
    model = mnist.MODELS[options.model](nf.random.key(1))
    model, state = mesh.shard((model, optimiser.init(model)), nf.P())
    step = parallel_step(optimiser, mesh, backend)
    judge = nf.jit(
        mnist.judge, mesh=mesh, in_shardings=(None, nf.P("data"), nf.P("data")), backend=backend
    )
    first = images[: mnist.BATCH], labels[: mnist.BATCH]
    sent = step.lower(model, state, *first).cost_analysis().collective_bytes
    say(f"On {mesh}, each rank sends {sent:,} bytes on each step.")
    for epoch in range(options.epochs):
        for batch in nf.random.permutation(nf.random.key(epoch), count).reshape(-1, mnist.BATCH):
            loss = step(model, state, images[batch], labels[batch])
        _, guesses = judge(model, images[count:], labels[count:])
        accuracy = np.mean(np.asarray(guesses) == labels[count:])
        say(f"epoch {epoch + 1}: loss {loss:.3f}, held-out accuracy {accuracy:.1%}")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
