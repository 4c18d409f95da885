"""GPT-2 in plain NumPy, generating text with and without numfuse.

python examples/gpt2.py "The meaning of life is" --tokens 60
"""

import argparse
import json
import math
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import CompiledTokenizer, Tokenizer

import numfuse as nf

MODELS = ("openai-community/gpt2", "distilbert/distilgpt2")


class Affine(NamedTuple):
    weight: np.ndarray
    bias: np.ndarray


class Block(NamedTuple):
    attention_norm: Affine
    attention_in: Affine
    attention_out: Affine
    mlp_norm: Affine
    mlp_in: Affine
    mlp_out: Affine


class Model(NamedTuple):
    token_embedding: np.ndarray
    position_embedding: np.ndarray
    blocks: list[Block]
    final_norm: Affine
    heads: int


class Cache(NamedTuple):
    """One block's keys and values for the tokens so far, as (head, position, feature)."""

    keys: np.ndarray
    values: np.ndarray


def linear(x: np.ndarray, layer: Affine) -> np.ndarray:
    return x @ layer.weight + layer.bias


def layer_norm(x: np.ndarray, layer: Affine) -> np.ndarray:
    centred = x - x.mean(axis=-1, keepdims=True)
    variance = (centred * centred).mean(axis=-1, keepdims=True)
    return centred / np.sqrt(variance + 1e-5) * layer.weight + layer.bias


def gelu(x: np.ndarray) -> np.ndarray:
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def softmax(x: np.ndarray) -> np.ndarray:
    exponentials = np.exp(x - x.max(axis=-1, keepdims=True))
    return exponentials / exponentials.sum(axis=-1, keepdims=True)


def attention(x: np.ndarray, block: Block, cache: Cache, start: int) -> np.ndarray:
    length, width = x.shape
    heads, _, features = cache.keys.shape
    end = start + length
    projected = linear(x, block.attention_in).reshape(length, 3, heads, features)
    queries, keys, values = projected.transpose(1, 2, 0, 3)
    cache.keys[:, start:end] = keys
    cache.values[:, start:end] = values

    scores = queries @ cache.keys[:, :end].transpose(0, 2, 1) / math.sqrt(features)
    is_visible = np.arange(end) <= np.arange(start, end)[:, None]
    mixed = softmax(np.where(is_visible, scores, -np.inf)) @ cache.values[:, :end]
    return linear(mixed.transpose(1, 0, 2).reshape(length, width), block.attention_out)


@nf.jit(dynamic_axes={"tokens": {0: "length"}})
def forward(model: Model, tokens: np.ndarray, caches: list[Cache], start: int) -> np.ndarray:
    """The logits after each of `tokens`, which follow the `start` tokens already in `caches`."""
    x = model.token_embedding[tokens] + model.position_embedding[start : start + len(tokens)]
    for block, cache in zip(model.blocks, caches, strict=True):
        x = x + attention(layer_norm(x, block.attention_norm), block, cache, start)
        x = x + linear(gelu(linear(layer_norm(x, block.mlp_norm), block.mlp_in)), block.mlp_out)
    return layer_norm(x, model.final_norm) @ model.token_embedding.T


def empty_caches(model: Model) -> list[Cache]:
    context, width = model.position_embedding.shape
    shape = (model.heads, context, width // model.heads)
    return [Cache(np.zeros(shape, np.float32), np.zeros(shape, np.float32)) for _ in model.blocks]


def generate(model: Model, prompt: list[int], count: int) -> list[int]:
    """The `count` tokens after the prompt, each the likeliest."""
    caches = empty_caches(model)
    tokens, seen = list(prompt), 0
    for _ in range(count):
        logits = forward(model, np.array(tokens[seen:]), caches, seen)
        seen = len(tokens)
        tokens.append(int(logits[-1].argmax()))
    return tokens[len(prompt) :]


def load(name: str) -> tuple[Model, CompiledTokenizer]:
    """Fetch a model from huggingface.co, unless an earlier run did."""
    config = json.loads(Path(hf_hub_download(name, "config.json")).read_text())
    stored = load_file(hf_hub_download(name, "model.safetensors"))
    weights = {key.removeprefix("transformer."): array for key, array in stored.items()}

    def affine(prefix: str) -> Affine:
        return Affine(weights[f"{prefix}.weight"], weights[f"{prefix}.bias"])

    parts = ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj")
    blocks = [
        Block(*(affine(f"h.{index}.{part}") for part in parts))
        for index in range(config["n_layer"])
    ]
    embeddings = weights["wte.weight"], weights["wpe.weight"]
    model = Model(*embeddings, blocks, affine("ln_f"), config["n_head"])
    return model, Tokenizer.from_file(hf_hub_download(name, "tokenizer.json")).compile()


def timed_generation(model: Model, prompt: list[int], count: int) -> tuple[list[int], float]:
    start = time.perf_counter()
    tokens = generate(model, prompt, count)
    return tokens, time.perf_counter() - start


def compare(model: Model, tokenizer: CompiledTokenizer, prompt: list[int], count: int) -> bool:
    """Print the text and both speeds, and return whether the two texts are the same."""
    _, compile_seconds = timed_generation(model, prompt, 1)
    tokens, seconds = timed_generation(model, prompt, count)
    print(tokenizer.decode(prompt + tokens), end="\n\n", flush=True)
    with nf.disable_jit():
        generate(model, prompt, 1)
        plain_tokens, plain_seconds = timed_generation(model, prompt, count)

    print(f"NumPy      {count / plain_seconds:6.1f} tokens/s")
    print(f"numfuse    {count / seconds:6.1f} tokens/s, {plain_seconds / seconds:.2f}x as fast")
    print(f"compiling  {compile_seconds:6.1f} s, once for all lengths")
    print("The two texts are the same." if tokens == plain_tokens else "The two texts DIFFER.")
    return tokens == plain_tokens


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "prompt",
        nargs="?",
        default="Alan Turing theorized that computers would one day become",
        help="the text to continue",
    )
    parser.add_argument("--model", choices=MODELS, default=MODELS[0], help="default: %(default)s")
    parser.add_argument("--tokens", type=int, default=40, help="how many to generate (default: 40)")
    options = parser.parse_args(arguments)
    if not options.prompt:
        parser.error("the prompt is empty: give some text to continue")
    if options.tokens < 1:
        parser.error("--tokens must be at least 1")

    try:
        model, tokenizer = load(options.model)
    except OSError as error:
        parser.exit(1, f"could not load {options.model}: {error}\n")
    prompt = tokenizer.encode(options.prompt).ids
    context = len(model.position_embedding)
    if len(prompt) + options.tokens > context:
        parser.error(
            f"the prompt's {len(prompt)} tokens and {options.tokens} new ones exceed the model's "
            f"limit of {context}: shorten the prompt or lower --tokens"
        )
    return 0 if compare(model, tokenizer, prompt, options.tokens) else 1


if __name__ == "__main__":
    raise SystemExit(main())
