"""Take the docs' picture of GPT-2's profile, with headless Chromium. Use a quiet machine.

python benchmarks/screenshot.py docs/profile.png
"""

import argparse
import io
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from playwright.sync_api import sync_playwright

import numfuse as nf

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import gpt2

TEXT = "Alan Turing theorized that computers would one day become able to think. "
TOKENS = 128
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--no-first-run"]


def picture(file):
    """The page after a click on the line that computes GELU."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        page = browser.new_page(viewport={"width": 1440, "height": 1090}, device_scale_factor=1.5)
        page.goto(file.as_uri())
        page.click("#source .line:has-text('np.tanh')")
        page.mouse.move(0, 0)
        page.locator("#source .line:has-text('def linear')").evaluate("at => at.scrollIntoView()")
        return Image.open(io.BytesIO(page.screenshot()))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", type=Path)
    output = parser.parse_args().output
    model, tokenizer = gpt2.load(gpt2.MODELS[0])
    tokens = np.resize(tokenizer.encode(TEXT).ids, TOKENS)
    profile = nf.profile(gpt2.forward, model, tokens, gpt2.empty_caches(model), 0)
    with tempfile.TemporaryDirectory() as folder:
        image = picture(profile.to_html(Path(folder, "profile.html")))
    image.quantize(dither=Image.Dither.NONE).save(output, optimize=True)


if __name__ == "__main__":
    main()
