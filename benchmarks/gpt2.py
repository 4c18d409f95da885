"""Check and time the GPT-2 of examples/gpt2.py, with and without numfuse.

    python benchmarks/gpt2.py --model distilbert/distilgpt2

Exits with 1 if the two texts differ, or the logits by more than 1e-3.
"""

import argparse
import functools
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from timing import seconds_per_call, timed

import numfuse as nf

# By its path, because this file has the same name.
gpt2 = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "examples" / "gpt2.py")))
PROMPT = "Alan Turing theorized that computers would one day become"
FORWARD_LENGTH = 128
LOGIT_TOLERANCE = 1e-3
PASSAGE = """
The lighthouse stood on a low reef, two miles from the harbour. Its keeper rowed out every Monday
with oil, bread and the week's newspapers, and wrote the weather in a green book. In the winter of
1911 a storm broke the glass of the lantern, and for three nights he kept the flame alive behind a
sheet of canvas. No ship was lost. When the town offered him a medal, he asked for a better boat
instead, and got neither. His daughter later became an engineer, and designed the electric lamp
that made his work unnecessary. She kept the green books in her office, and said that they were
the only honest record of the coast that anyone had ever made.
"""


def without_numfuse(call):
    def plain():
        with nf.disable_jit():
            return call()

    return plain


def best_times(call, rounds, seconds):
    """NumPy's time and numfuse's. They take turns, so that a busy spell slows both."""
    sides = without_numfuse(call), call
    times = [[seconds_per_call(side, seconds, least=1) for side in sides] for _ in range(rounds)]
    return np.min(times, axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=gpt2.MODELS, default=gpt2.MODELS[0])
    parser.add_argument("--tokens", type=int, default=40, help="how many to generate (default: 40)")
    parser.add_argument("--rounds", type=int, default=2, help="0 only checks (default: 2)")
    parser.add_argument("--seconds", type=float, default=2, help="for each timing (default: 2)")
    options = parser.parse_args()
    if not 1 <= options.tokens <= 1000:
        parser.error("--tokens must be from 1 to 1000")

    model, tokenizer = gpt2.load(options.model)
    prompt = tokenizer.encode(PROMPT).ids
    passage = np.array(tokenizer.encode(" ".join(PASSAGE.split())).ids[:FORWARD_LENGTH])
    arguments = model, passage, gpt2.empty_caches(model), 0
    forward = functools.partial(gpt2.forward, *arguments)
    generate = functools.partial(gpt2.generate, model, prompt, options.tokens)

    logits, first_call = timed(forward)
    error = np.abs(logits - without_numfuse(forward)()).max()
    tokens = generate()
    is_same = tokens == without_numfuse(generate)()
    print(f"{options.model}: {tokenizer.decode(prompt + tokens)!r}")
    print(f"same text as NumPy   {'yes' if is_same else 'NO'}")
    print(f"largest logit error  {error:.1e}, over {len(passage)} tokens")
    print(f"compiles             {gpt2.forward.cache_info().compiles}, for all lengths")
    print(f"first call           {first_call:.2f} s, with compiling", flush=True)

    if options.rounds > 0:
        plain, fast = best_times(forward, options.rounds, options.seconds)
        times = f"NumPy {plain * 1e3:.1f} ms, numfuse {fast * 1e3:.1f} ms"
        print(f"{len(passage)}-token forward    {times}: {plain / fast:.2f}x", flush=True)
        plain, fast = options.tokens / best_times(generate, options.rounds, options.seconds)
        print(f"tokens/s with cache  NumPy {plain:.1f}, numfuse {fast:.1f}: {fast / plain:.2f}x")
    return 0 if is_same and error <= LOGIT_TOLERANCE else 1


if __name__ == "__main__":
    raise SystemExit(main())
