"""The distribution works without a checkout. It reuses the test environment's dependencies, so it needs no index."""

import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import pytest

from tests.support.prerequisites import ROOT, require_program

PACKAGES = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"]["wheel"][
    "packages"
]


def run_command(*command, cwd):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def list_files(package: Path):
    paths = (path for path in package.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(package) for path in paths}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the working tree's sources, including uncommitted changes."""
    directory = tmp_path_factory.mktemp("repository")
    for name in PACKAGES:
        shutil.copytree(ROOT / name, directory / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, directory)
    git = (
        require_program("git"),
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.com",
        "-c",
        "commit.gpgsign=false",
    )
    for arguments in (["init"], ["add", "."], ["commit", "--message=Sources"]):
        run_command(*git, *arguments, cwd=directory)
    return directory


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_demo_and_run_work_once_installed(source, repository, tmp_path):
    uv = (require_program("uv"), "--offline", "--no-cache")
    if source == "wheel":
        # With no option, the wheel is built from the source archive, as a release's is.
        run_command(*uv, "build", "--no-build-isolation", "--python", sys.executable, "-o", tmp_path, cwd=repository)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        requirement = f"git+{repository.as_uri()}"
    run_command(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=tmp_path)
    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    # Python skips the .pth files of a directory that a .pth file adds, which excludes the editable install.
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    run_command(*uv, "pip", "install", "--python=venv", "--no-deps", "--no-build-isolation", requirement, cwd=tmp_path)

    for name in PACKAGES:
        assert list_files(site / Path(name).name) == list_files(repository / name)
    outgate = tmp_path / "venv/bin/outgate"
    assert "approve" in run_command(outgate, "demo", cwd=tmp_path)
    (tmp_path / "policy.yaml").write_text(run_command(outgate, "demo", "--show-policy", cwd=tmp_path))
    script = (
        "import outgate, urllib.request as u; print(outgate.__file__, u.urlopen('http://outgate.internal/').status)"
    )
    output = run_command(outgate, "run", "-f", "policy.yaml", "--", "venv/bin/python", "-c", script, cwd=tmp_path)
    assert output == f"{site}/outgate/__init__.py 200\n"
