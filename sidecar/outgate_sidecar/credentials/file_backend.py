"""The backend for the YAML file of `outgate run --secrets`."""

import logging
from typing import Any

from outgate.model.credentials import Credential
from outgate_sidecar.credentials.backend import (
    CredentialError,
    SecretBackend,
    SecretData,
    VersionedSecret,
    extract_fields,
)

MAX_SECRETS_FILE_BYTES = 1 << 20
"""Limit: The secrets file of `outgate run`. Beyond it, the command exits with an error."""
_DUPLICATE_KEY = "the secrets file repeats a key at line {line}; delete one of the two entries"
_FORMAT_HINT = "write `credential name: value`, or a mapping of fields in place of the value"

log = logging.getLogger(__name__)


class FileBackend(SecretBackend):
    def __init__(self, text: bytes) -> None:
        """Raise `ValueError` if `text` is invalid. The parser's message is omitted because it may quote a secret."""
        from outgate.loader.yaml_parser import DuplicateKeyError, YamlError, parse_yaml

        if len(text) > MAX_SECRETS_FILE_BYTES:
            raise ValueError("the secrets file is over the limit of 1 MiB")
        try:
            documents = [document for document in parse_yaml(text, literal_scalars=True) if document.value]
        except DuplicateKeyError as error:
            raise ValueError(_DUPLICATE_KEY.format(line=error.line)) from None
        except YamlError as error:
            raise ValueError(
                f"the secrets file is not valid YAML at line {error.line}; "
                f"use UTF-8 and plain spaces, and {_FORMAT_HINT}"
            ) from None
        self._values: dict[str, Any] = {}
        for document in documents:
            if not isinstance(document.value, dict):
                raise ValueError(f"the secrets file is not a mapping; {_FORMAT_HINT}")
            for name in document.value:
                if name in self._values:
                    raise ValueError(_DUPLICATE_KEY.format(line=document.get_line((name,))))
            self._values |= document.value
        for entry_number, value in enumerate(self._values.values(), 1):
            if not value or isinstance(value, list):
                raise ValueError(f"entry {entry_number} of the secrets file is empty or a list; {_FORMAT_HINT}")

    async def read_secret(self, credential: Credential, previous: SecretData | None) -> SecretData:
        return SecretData(extract_fields((await self.read_versioned(credential)).data))

    async def read_versioned(self, credential: Credential) -> VersionedSecret:
        value = self._values.get(credential.name)
        if value is None:
            raise CredentialError("The secrets file has no entry of that name.")
        return VersionedSecret(value if isinstance(value, dict) else {credential.key: value}, 0)

    async def write_versioned(self, credential: Credential, secret: VersionedSecret) -> bool:
        """Store `secret` in memory only. There is no other writer, so versions are not compared."""
        key = credential.settings.get_rotating_key() or ""
        if secret.data.get(key) != (await self.read_versioned(credential)).data.get(key):
            log.warning('credential "%s": "%s" was rotated, so the secrets file is out of date', credential.name, key)
        self._values[credential.name] = dict(secret.data)
        return True
