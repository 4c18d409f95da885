"""Name what is in photographs with a pretrained ResNet-18.

    python examples/resnet.py photo.jpg --output resnet.png

The weights are timm/resnet18.a1_in1k, fetched from huggingface.co on the first run.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from matplotlib import cbook
from matplotlib.figure import Figure
from PIL import Image, ImageOps
from tqdm import tqdm

import numfuse as nf
from numfuse import nn

MODEL = "timm/resnet18.a1_in1k"
NAMES_FROM = "microsoft/resnet-50"  # Its configuration lists ImageNet's classes.
SIZE, CROP = 224, 0.95
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
SAMPLE = Path(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))

Weights = dict[str, np.ndarray]


def conv_norm(x: np.ndarray, weights: Weights, conv: str, norm: str, stride: int = 1) -> np.ndarray:
    filters = weights[f"{conv}.weight"]
    return nn.batch_norm(
        nn.conv(x, filters, stride=stride, padding=len(filters) // 2),
        weights[f"{norm}.weight"],
        weights[f"{norm}.bias"],
        mean=weights[f"{norm}.running_mean"],
        variance=weights[f"{norm}.running_var"],
    )


def block(x: np.ndarray, weights: Weights, name: str, stride: int) -> np.ndarray:
    y = nn.relu(conv_norm(x, weights, f"{name}.conv1", f"{name}.bn1", stride))
    y = conv_norm(y, weights, f"{name}.conv2", f"{name}.bn2")
    if stride > 1:
        x = conv_norm(x, weights, f"{name}.downsample.0", f"{name}.downsample.1", stride)
    return nn.relu(x + y)


@nf.jit
def resnet(weights: Weights, images: np.ndarray) -> np.ndarray:
    """The logits for `images`, of shape (..., height, width, 3) and from 0 to 1."""
    x = nn.relu(conv_norm((images - MEAN) / DEVIATION, weights, "conv1", "bn1", stride=2))
    x = nn.max_pool(x, (3, 3), stride=2, padding=1)
    for stage, stride in (("layer1", 1), ("layer2", 2), ("layer3", 2), ("layer4", 2)):
        x = block(x, weights, f"{stage}.0", stride)
        x = block(x, weights, f"{stage}.1", 1)
    return x.mean(axis=(-3, -2)) @ weights["fc.weight"].T + weights["fc.bias"]


def load_weights() -> Weights:
    """PyTorch's filters are (outputs, inputs, height, width). Ours have their channels last."""
    return {
        name: np.ascontiguousarray(array.transpose(2, 3, 1, 0)) if array.ndim == 4 else array
        for name, array in nn.load(hf_hub_download(MODEL, "model.safetensors")).items()
    }


def load_names() -> list[str]:
    names = json.loads(Path(hf_hub_download(NAMES_FROM, "config.json")).read_text())["id2label"]
    return [names[str(index)].split(",")[0] for index in range(len(names))]


def load_image(path: Path) -> np.ndarray:
    """The middle square of a photograph, at the size that the model was trained on."""
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file).convert("RGB")
    image = ImageOps.fit(image, (SIZE, SIZE), Image.Resampling.BICUBIC, bleed=(1 - CROP) / 2)
    return np.asarray(image) / np.float32(255)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photos", type=Path, nargs="*", default=[SAMPLE], help="default: a sample")
    parser.add_argument("--output", type=Path, default="resnet.png", help="default: %(default)s")
    options = parser.parse_args(arguments)
    if not options.output.parent.is_dir():
        parser.error(f"there is no folder {options.output.parent}")
    try:
        images = [load_image(path) for path in options.photos]
        weights, names = load_weights(), load_names()
    except OSError as error:
        parser.exit(1, f"could not load a photograph or the model: {error}\n")

    figure = Figure(figsize=(8, 2.5 * len(images)), layout="constrained")
    rows = figure.subplots(len(images), 2, squeeze=False)
    for path, image, (left, right) in zip(tqdm(options.photos), images, rows, strict=True):
        chances = nn.softmax(resnet(weights, image))
        best = np.argsort(-chances)[:5]
        tqdm.write(f"{path.name}: " + ", ".join(f"{names[at]} {chances[at]:.0%}" for at in best))
        left.imshow(image)
        left.set_axis_off()
        right.barh(range(5, 0, -1), chances[best], tick_label=[names[at] for at in best])
        right.set(xlim=(0, 1), xlabel="probability")
    figure.savefig(options.output)
    print(f"Wrote {options.output}")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
