"""AWS Signature Version 4."""

import re
from typing import Annotated

from outgate.model.base import doc
from outgate.model.credential_kinds.base import (
    CredentialKind,
    FieldErrors,
)


class Aws(CredentialKind, frozen=True):
    service: Annotated[str, doc("The service's signing name, such as s3 or bedrock.")]
    region: Annotated[str, doc("The region to sign for.")]
    access_key_id_key: Annotated[str, doc("The field of the secret that holds the access key id.")] = "access_key"

    default_key = "secret_key"
    placeholders = {"AWS_ACCESS_KEY_ID": "OUTGATEPLACEHOLDER00", "AWS_SECRET_ACCESS_KEY": "outgate-placeholder"}  # noqa: RUF012

    def validate_settings(self) -> FieldErrors:
        for field, value, example in (("service", self.service, "s3"), ("region", self.region, "eu-west-1")):
            if not re.fullmatch(r"[A-Za-z0-9._-]{1,64}", value):
                yield (field,), f"{value[:100]!r} is not a {field}; write one such as {example}"
