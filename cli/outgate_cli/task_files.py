"""Loading of a `--task` file."""

from pathlib import Path

import click
from msgspec.structs import replace

from outgate.escaping import escape_control_characters
from outgate.loader.yaml_parser import MAX_FILE_BYTES, YamlDocument, YamlError, parse_yaml
from outgate.policy.findings import PolicyError
from outgate.policy.validation import convert_to_model
from outgate.task import Task


def load_task(path: Path) -> Task:
    try:
        with path.open("rb") as file:
            documents = parse_yaml(file.read(MAX_FILE_BYTES + 1))
        if len(documents) != 1:
            raise YamlError(1, f"the file has {len(documents)} documents; write one task, with summary and params")
        return _restore_literal_params(convert_to_model(documents[0].value, Task), documents[0])
    except YamlError as error:
        raise click.ClickException(escape_control_characters(f"{path}:{error.line}: {error}")) from None
    except PolicyError as error:
        raise click.ClickException(escape_control_characters(f"{path}: {error}")) from None


def _restore_literal_params(task: Task, document: YamlDocument) -> Task:
    """Restore the source text of integer params that YAML reinterprets, such as 0123 (83): they fill path segments."""
    literals = {
        name: document.get_node("params", name).value for name, value in task.params.items() if isinstance(value, int)
    }
    changed = {name: text for name, text in literals.items() if text != str(task.params[name])}
    return replace(task, params=task.params | changed)
