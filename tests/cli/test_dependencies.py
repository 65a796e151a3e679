"""What is declared is what is imported, for the distribution and for the sidecar's image."""

import ast
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from functools import cache
from importlib.metadata import packages_distributions

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.prerequisites import ROOT

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PACKAGES = [ROOT / name for name in PYPROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]]
get_distributions = cache(packages_distributions)


def find_imported_distributions(*directories):
    """Includes imports inside functions, which only some policies reach."""
    modules = set()
    for path in (path for directory in directories for path in directory.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                modules.update(alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                modules.add(node.module.partition(".")[0])
    modules -= {*sys.stdlib_module_names, *(package.name for package in PACKAGES)}
    names = {canonicalize_name(name) for module in modules for name in get_distributions()[module]}
    # Only tests use these, which share the namespace package `google` with protobuf.
    return names - {"google-genai", "google-auth"}


def read_locked_versions(name):
    return dict(re.findall(r"^([\w.-]+)==(\S+)", (ROOT / "requirements" / name).read_text(), re.MULTILINE))


@pytest.fixture(scope="module")
def sidecar_sources(tmp_path_factory):
    """The files that the Dockerfile's `sidecar` stage copies, laid out as in the image."""
    directory = tmp_path_factory.mktemp("image")
    stage = (ROOT / "Dockerfile").read_text().replace("\\\n", "").partition(" AS sidecar\n")[2].partition("\nFROM")[0]
    for sources, target in re.findall(r"^COPY (.+) /opt/outgate/src/(\S*)$", stage, re.MULTILINE):
        (directory / target).mkdir(parents=True, exist_ok=True)
        for source in (ROOT / name for name in sources.split()):
            if source.is_dir():
                shutil.copytree(source, directory / target, dirs_exist_ok=True)
            else:
                shutil.copy(source, directory / target)
    return directory


def test_the_distribution_declares_exactly_what_it_imports():
    declared = {Requirement(requirement).name for requirement in PYPROJECT["project"]["dependencies"]}
    # SQLAlchemy imports aiosqlite by the name in the database URL, and postgast's library is loaded through ctypes.
    assert declared == find_imported_distributions(*PACKAGES) | {"aiosqlite", "postgast"}


def test_the_sidecar_group_is_exactly_what_its_image_imports(sidecar_sources):
    assert set(PYPROJECT["dependency-groups"]["sidecar"]) == find_imported_distributions(sidecar_sources) | {"postgast"}


def test_the_sidecar_lock_has_its_group_at_the_tested_versions_and_no_server_library():
    locked = read_locked_versions("sidecar.txt")
    assert locked.keys() >= set(PYPROJECT["dependency-groups"]["sidecar"])
    assert locked.items() <= read_locked_versions("runtime.txt").items() <= read_locked_versions("dev.txt").items()
    assert not locked.keys() & {"kubernetes", "kopf", "pydantic", "sqlalchemy", "asyncpg", "slack-sdk", "jinja2"}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--help"], "doctor"),
        (["capture", "--help"], "--probe-sources"),
        (["sidecar", "--settings={}"], "is not valid"),
        (["doctor", "--inside=sidecar"], "KeyError: 'OUTGATE_"),
    ],
)
def test_the_commands_of_an_agents_pod_load_from_the_sidecar_image_sources(sidecar_sources, arguments, expected):
    """No pod's settings are given, so each stops early. With -S, the checkout is not importable."""
    environment = {"PYTHONPATH": f"{sidecar_sources}:{sysconfig.get_path('purelib')}"}
    command = [sys.executable, "-S", "-c", "from outgate_cli.main import main; main()", *arguments]
    result = subprocess.run(command, cwd=sidecar_sources, env=environment, capture_output=True, text=True)
    assert expected in result.stdout + result.stderr
