"""numfuse as a user gets it: built, installed away from the checkout, and run."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def project(tmp_path):
    """A copy of the working tree's package, so that a build leaves nothing in the checkout."""
    folder = tmp_path / "project"
    shutil.copytree(ROOT / "src", folder / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


def check_installation(requirement, project):
    """Install numfuse alone, beside this environment's dependencies, and run the demo."""
    site = project.with_name("site")
    options = "--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--no-cache-dir"
    run(sys.executable, "-m", "pip", "install", *options, "--target", site, requirement)

    def files(folder):
        return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}

    assert files(site / "numfuse") == files(project / "src" / "numfuse")
    shutil.rmtree(project)

    # There is no C compiler, or any other program, on this PATH.
    environment = os.environ | {"PATH": str(site / "bin"), "PYTHONPATH": str(site)}
    environment["NUMFUSE_CACHE"] = "0"
    outside = {"env": environment, "cwd": site.parent}
    origin = run(sys.executable, "-c", "import numfuse; print(numfuse.__file__)", **outside)
    assert Path(origin.strip()).is_relative_to(site)
    rows = [line for line in run("numfuse", "demo", **outside).splitlines() if " ms " in line]
    assert len(rows) >= 3
    assert all(row.endswith(" same") for row in rows)


def test_a_wheel_built_from_the_source_archive(project):
    run(sys.executable, "-m", "build", "--no-isolation", project)
    (wheel,) = (project / "dist").glob("numfuse-*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert "numfuse/py.typed" in names
    assert any(name.endswith("/LICENSE") for name in names)
    check_installation(wheel, project)


@pytest.mark.system
def test_a_git_url(project):
    environment = os.environ | {"GIT_CONFIG_GLOBAL": os.devnull}
    author = "-c", "user.name=Test", "-c", "user.email=test@example.com"
    for command in (["init"], ["add", "."], [*author, "commit", "--message", "Everything"]):
        run("git", *command, cwd=project, env=environment)
    check_installation(f"git+{project.as_uri()}", project)
