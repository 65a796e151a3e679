"""Finds the policies and the test files in a directory, such as a repository that holds other YAML too."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from outgate_cli.policy_files import add_context_presets, read_policy_file

if TYPE_CHECKING:
    from outgate.loader.documents import PolicyFile
    from outgate.presets.shared import SharedPresets

FILE_OR_DIRECTORY = click.Path(exists=True, allow_dash=True, path_type=Path)

# A file is selected by its text, so that one with a syntax error is reported and not skipped.
_POLICY_TEXT = re.compile(rb"""(?i)apiVersion["']?\s*:\s*["']?outgate\.dev|kind["']?\s*:\s*["']?(Cluster)?AgentP""")
_NAMESPACE_TEXT = re.compile(rb"""(?m)^kind: *["']?Namespace\b""")
_TEST_TEXT = re.compile(rb"""(?m)^(\xef\xbb\xbf)?["']?cases["']?\s*:""")


def _list_documents(directory: Path) -> Iterator[tuple[Path, bytes]]:
    from outgate.loader.yaml_parser import MAX_FILE_BYTES

    def raise_error(error: OSError) -> None:
        raise error

    for parent, directory_names, file_names in directory.walk(on_error=raise_error):
        directory_names[:] = sorted(name for name in directory_names if not name.startswith("."))
        for path in (parent / name for name in sorted(file_names)):
            if path.suffix.lower() in (".yaml", ".yml", ".json") and path.is_file():
                with path.open("rb") as file:
                    yield path, file.read(MAX_FILE_BYTES).replace(b"\0", b"")


def _find_presets(directory: Path) -> SharedPresets:
    files = (file for file, text in _list_documents(directory) if b"ClusterAgentPreset" in text)
    return {name: preset for file in files for name, preset in read_policy_file(file).presets.items()}


def _is_test_file(path: Path, text: bytes) -> bool:
    return path.stem.endswith(".test") or _TEST_TEXT.search(text) is not None


def find_test_files(paths: Iterable[Path]) -> Iterator[Path]:
    """Yield each file of `paths`, and the test files below each directory, whose presets they may use."""
    for path in paths:
        if not path.is_dir():
            yield path
        elif test_files := [file for file, text in _list_documents(path) if _is_test_file(file, text)]:
            add_context_presets(_find_presets(path))
            yield from test_files
        else:
            raise click.ClickException(f"{path} holds no test file; add one with cases:, such as policy.test.yaml")


def read_policy_tree(path: Path) -> dict[Path, PolicyFile]:
    """Load the file `path`, or each file below that directory that has Outgate's objects or a Namespace."""
    if not path.is_dir():
        return {path: read_policy_file(path)}
    files, presets = {}, _find_presets(path)
    for file, text in _list_documents(path):
        if _POLICY_TEXT.search(text):
            files[file] = read_policy_file(file, presets)
        elif _NAMESPACE_TEXT.search(text):
            files[file] = read_policy_file(file)._replace(errors=[])
    return files


def merge_policy_files(files: Iterable[PolicyFile]) -> PolicyFile:
    """Return the objects of `files` as if they were in one file."""
    from outgate.loader.documents import PolicyFile

    contents = list(files)
    return PolicyFile(
        [document for file in contents for document in file.documents],
        [ceiling for file in contents for ceiling in file.ceilings],
        [error for file in contents for error in file.errors],
        [resource for file in contents for resource in file.other_objects],
    )
