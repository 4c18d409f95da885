"""A profile's page, in headless Chromium."""

import runpy
import shutil
import subprocess
import sys

import gpt2
import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

import numfuse as nf

OFFLINE = """
    --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync
"""
MARKUP = "</script><script>document.title = 'ran'</script><img src=x><!-- & {{ 7 * 7 }}"
SOURCE = f"""import numpy as np


def model(params, x):
    hidden = np.tanh(x @ params[{MARKUP!r}])  # {MARKUP}
    for _ in range(3):
        hidden = hidden - hidden.mean(axis=0)
    e = np.exp(hidden)
    return np.sort(e / e.sum(axis=1, keepdims=True))
"""


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium")
    assert path, "these tests need chromium on the PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE.split())


@pytest.fixture
def visit(browser):
    """Opens a file, and fails on an error in it or a request for anything else."""
    page, problems, files = browser.new_page(viewport={"width": 1400, "height": 850}), [], []
    page.on("pageerror", problems.append)
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: request.url in files or problems.append(request.url))

    def go(path):
        files.append(path.as_uri())
        page.goto(files[-1])
        return page

    yield go
    page.close()
    assert not problems


@pytest.fixture(scope="module")
def profile(tmp_path_factory):
    file = tmp_path_factory.mktemp("source") / "<b>model&.py"
    file.write_text(SOURCE)
    model = runpy.run_path(str(file))["model"]
    return nf.profile(model, {MARKUP: np.ones((90, 200))}, np.ones((300, 90)))


def kernels_at(profile, line):
    return [k.name for k in profile.kernels if line in (where.line for where in k.lines)]


def test_clicking_a_line_shows_its_kernel_everywhere(visit, profile, tmp_path):
    page, (name,) = visit(profile.to_html(tmp_path / "page.html")), kernels_at(profile, 8)
    page.click("#source [data-line='0:8']")
    expect(page.locator("#details h3")).to_contain_text(f"{name}exp")
    expect(page.locator("#details")).to_contain_text("not fused with")
    expect(page.locator("#kernels tbody tr:visible td:first-child")).to_have_text([name])
    expect(page.locator("#fusion .chosen")).to_contain_text("exp [300,200]")
    expect(page.locator("#fusion .chosen")).to_be_in_viewport()
    expect(page.locator("#source .related .number")).to_have_text(["8", "9"])
    page.click("[data-view=roofline]")
    expect(page.locator(f"#roofline [data-kernel={name}].chosen")).to_be_visible()
    assert page.locator("#roofline [data-kernel]").last.get_attribute("data-kernel") == name
    page.click("[data-stage=loops]")
    expect(page.locator("#stage .chosen")).to_contain_text("kernel by rows")
    page.click("[data-stage=optimized]")
    expect(page.locator("#stage .chosen")).to_contain_text(["<exp>"])
    page.click("#everything")
    expect(page.locator("#kernels tbody tr:visible")).to_have_count(len(profile.kernels))


def test_clicking_a_kernel_or_a_buffer_shows_its_lines(visit, profile, tmp_path):
    page, (product,) = visit(profile.to_html(tmp_path / "page.html")), kernels_at(profile, 5)
    page.click("#source [data-line='0:9']")
    page.click(f"#fusion [data-kernel={product}]")
    expect(page.locator("#source .related .number")).to_have_text(["5"])
    page.click("#source [data-line='0:9']")
    page.click("[data-view=buffers]")
    page.locator(f"#buffers [data-kernel={product}]").first.click()
    expect(page.locator("#source .related .number")).to_have_text(["5"])


def test_every_stage_is_there_and_the_slowest_line_is_darkest(visit, profile, tmp_path):
    page = visit(profile.to_html(tmp_path / "page.html"))
    for stage, text in [("graph", "graph model("), ("llvm", "define"), ("asm", "numfuse_main")]:
        page.click(f"[data-stage={stage}]")
        expect(page.locator("#stage pre")).to_contain_text(text)

    def blue(where):
        line = page.locator(f"#source [data-line='0:{where.line}']")
        return int(line.evaluate("e => getComputedStyle(e).backgroundColor.match(/\\d+/g)[2]"))

    shades = list(map(blue, profile.lines))
    assert shades == sorted(shades) and shades[0] < shades[-1]


def test_source_text_stays_text(visit, profile, tmp_path):
    page = visit(profile.to_html(tmp_path / "page.html"))
    page.click("#source [data-line='0:5']")
    assert page.locator("#source .chosen .code").text_content() == SOURCE.splitlines()[4]
    expect(page.locator("#details")).to_contain_text(MARKUP)
    expect(page.locator("#fusion .chosen")).to_contain_text("</script><script>")
    expect(page.locator("#source h3")).to_have_text("<b>model&.py")
    assert page.title() == "model: numfuse profile"
    assert (page.locator("script").count(), page.locator("img").count()) == (2, 0)


def test_a_notebook_gets_the_page_in_a_frame(visit, profile, tmp_path):
    (tmp_path / "notebook.html").write_text(f"<meta charset=utf-8>{profile._repr_html_() * 2}")
    page = visit(tmp_path / "notebook.html")
    second = page.frame_locator("iframe >> nth=1")
    second.locator("#source [data-line='0:8']").click()
    expect(second.locator("#details h3")).to_contain_text("exp")
    expect(page.frame_locator("iframe >> nth=0").locator("#source .chosen")).to_have_count(0)


def test_a_function_with_no_source_or_no_kernels(visit, tmp_path):
    generated = eval(compile("lambda x: x * 2", "<generated>", "eval"))
    page = visit(nf.profile(generated, np.ones(9)).to_html(tmp_path / "a.html"))
    expect(page.locator("#source .related")).to_contain_text("(no source)")
    page = visit(nf.profile(lambda x: x, np.ones(9)).to_html(tmp_path / "b.html"))
    expect(page.locator("#source")).to_contain_text("No line")


def test_without_the_extra_only_the_page_is_missing(tmp_path):
    script = """
import sys
sys.modules.update(dict.fromkeys(["jinja2", "matplotlib", "pygments", "pygraphviz"]))
import numpy as np, numfuse as nf
profile = nf.profile(np.exp, np.ones(9))
assert "GB/s" in str(profile) and profile._repr_html_() is None
profile.to_html("page.html")
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert "pip install '.[report]'" in done.stderr.splitlines()[-1]


@pytest.mark.thorough
def test_the_page_stays_usable_for_gpt2(visit, tmp_path):
    def affine(*shape):
        return gpt2.Affine(np.full(shape, 0.01, np.float32), np.zeros(shape[-1], np.float32))

    shapes = [(768,), (768, 2304), (768, 768), (768,), (768, 3072), (3072, 768)]
    blocks = [gpt2.Block(*(affine(*shape) for shape in shapes)) for _ in range(12)]
    embeddings = (np.ones((rows, 768), np.float32) for rows in (50257, 1024))
    model = gpt2.Model(*embeddings, blocks, affine(768), 12)
    profile = nf.profile(gpt2.forward, model, np.arange(16), gpt2.empty_caches(model), 0)
    path = profile.to_html(tmp_path / "gpt2.html")
    assert path.stat().st_size < 4e6 and len(str(profile).splitlines()) < 45
    page = visit(path)
    expect(page.locator("#fusion [data-kernel]")).to_have_count(len(profile.kernels))
    page.click("#source .line:has-text('np.tanh')")
    expect(page.locator("#kernels tbody tr:visible")).to_have_count(12)
    page.locator("#kernels tbody tr:visible").last.click()
    box = page.locator("#fusion .chosen")
    expect(box).to_be_in_viewport(ratio=0.9)
    expect(box).to_contain_text("mlp_in.weight")
    assert box.locator("text").first.bounding_box()["height"] >= 12


BROKEN = f"""import numpy as np
import pandas as pd

Odd = type({MARKUP!r}, (pd.Series,), dict(__module__="pandas"))


def model(x):
    for _ in range(3):
        x = np.tanh(x) - x.mean()
        abs(Odd(x))  # {MARKUP}
    return x
"""


def test_a_python_line_shows_its_cause_as_text(visit, tmp_path):
    (file := tmp_path / "<b>model&.py").write_text(BROKEN)
    profile = nf.profile(runpy.run_path(str(file))["model"], np.ones(5000))
    page = visit(profile.to_html(tmp_path / "page.html"))
    expect(page.locator("#source .way").filter(has_text="native")).to_have_count(1)
    expect(page.locator("#python .cause").first).to_contain_text(MARKUP)
    page.click("#source [data-line='0:8']")
    expect(page.locator("#details")).to_contain_text("at <b>model&.py:10, only Python can")
    expect(page.locator("#details")).to_contain_text(MARKUP)
    expect(page.locator("#kernels tbody tr:visible")).to_have_count(0)
    page.click("#source [data-line='0:9']")
    expect(page.locator("#details h3")).to_contain_text("k")
    page.click("#python .cause[data-line='0:10']")
    expect(page.locator("#source .chosen .way")).to_have_text("Python")
    assert page.title() == "model: numfuse profile" and not page.locator("img").count()


def test_a_page_with_no_kernel_shows_why(visit, tmp_path):
    page = visit(nf.profile(lambda: locals()).to_html(tmp_path / "page.html"))
    expect(page.locator("#python")).to_contain_text("locals")
