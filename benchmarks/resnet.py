"""Check the ResNet-18 of examples/resnet.py against PyTorch's operators, and time both.

    python benchmarks/resnet.py --batch 8

Exits with 1 if any logit differs by more than 1e-3.
"""

import argparse
import functools
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from timing import seconds_per_call, timed
from torch.nn import functional

# By its path, because this file has the same name.
EXAMPLE = Path(__file__).parents[1] / "examples" / "resnet.py"
example = SimpleNamespace(**runpy.run_path(str(EXAMPLE)))
LOGIT_TOLERANCE = 1e-3


@torch.inference_mode()
def with_torch(weights, images):
    """From the weights as they are published, so that their conversion is checked too."""

    def conv_norm(x, conv, norm, stride=1):
        filters = weights[f"{conv}.weight"]
        x = functional.conv2d(x, filters, stride=stride, padding=filters.shape[-1] // 2)
        parts = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(x, *(weights[f"{norm}.{part}"] for part in parts))

    x = torch.from_numpy((images - example.MEAN) / example.DEVIATION).permute(0, 3, 1, 2)
    x = functional.max_pool2d(conv_norm(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for name in (f"layer{stage}.{number}" for stage in range(1, 5) for number in range(2)):
        shrinks = f"{name}.downsample.0.weight" in weights
        y = conv_norm(x, f"{name}.conv1", f"{name}.bn1", 2 if shrinks else 1).relu()
        y = conv_norm(y, f"{name}.conv2", f"{name}.bn2")
        if shrinks:
            x = conv_norm(x, f"{name}.downsample.0", f"{name}.downsample.1", 2)
        x = (x + y).relu()
    return functional.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"]).numpy()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch", type=int, default=1, help="images in a call (default: 1)")
    parser.add_argument("--seconds", type=float, default=2, help="0 only checks (default: 2)")
    options = parser.parse_args()
    if options.batch < 1:
        parser.error("--batch must be at least 1")

    photo = example.load_image(example.SAMPLE)
    images = np.stack([np.roll(photo, 9 * at, axis=1) for at in range(options.batch)])
    published = load_file(hf_hub_download(example.MODEL, "model.safetensors"))
    filters = {name: array for name, array in published.items() if array.ndim == 4}
    for name, array in filters.items():  # Like the images. It spares PyTorch a copy in each call.
        published[name] = array.contiguous(memory_format=torch.channels_last)
    ours = functools.partial(example.resnet, example.load_weights(), images)
    theirs = functools.partial(with_torch, published, images)

    logits, first_call = timed(ours)
    error = np.abs(logits - theirs()).max()
    print(f"The logits differ from PyTorch's by at most {error:.1e}.")
    if options.seconds > 0:
        for name, call in (("numfuse", ours), ("PyTorch", theirs)):
            print(f"{name:10}{seconds_per_call(call, options.seconds) * 1e3:8.1f} ms")
        print(f"{'compiling':10}{first_call:8.1f} s")
    return 0 if error <= LOGIT_TOLERANCE else 1


if __name__ == "__main__":
    raise SystemExit(main())
