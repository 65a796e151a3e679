"""AWS Signature Version 4. The agent signs with placeholder keys, and the request is signed again.

Reference: Credentials / AWS signatures

The secret has the fields `access_key`, `secret_key` and optionally `session_token`, as Vault's AWS engine returns them.
The agent gets placeholders in `AWS_ACCESS_KEY_ID` and `AWS_SECRET_ACCESS_KEY`. The sidecar removes the agent's
signature, from headers or a presigned URL, and signs again. Use one credential for each service and region; those with
the same `vault` share keys.

Uploads to S3 stream, including `aws-chunked` bodies with checksum trailers. Other services' bodies are spooled first,
to be hashed. Signatures on each chunk or event are refused, and Signature Version 4A is not supported. Only IAM bounds
what a request names outside its path, as `x-amz-copy-source` does.
"""

import re
from urllib.parse import quote, unquote_to_bytes

from awscrt import auth, http
from awscrt.exceptions import AwsCrtError

from outgate.model.credential_kinds.aws import Aws
from outgate.model.credentials import Credential
from outgate.protocols.http.action import HttpAction
from outgate.reasons import ActionRefusedError, Reason
from outgate_sidecar.credentials.auth_stripping import AuthStrippingGrant, validate_header_value
from outgate_sidecar.credentials.grant_request import GrantRequest
from outgate_sidecar.credentials.kinds import GrantFactory

_PAYLOAD_HASH_HEADER = b"x-amz-content-sha256"
_SIGNATURE_HEADERS = (
    "x-amz-date",
    "x-amz-security-token",
    "x-amz-s3session-token",
    "x-amz-region-set",
    "x-amzn-authorization",
)
# The parameters of a presigned URL (Signature Version 2 or 4) that `AuthStrippingGrant` does not already strip.
_SIGNATURE_PARAMETERS = ("X-Amz-Algorithm", "X-Amz-Date", "X-Amz-Expires", "X-Amz-SignedHeaders", "Signature")
# S3 verifies the body against these x-amz-content-sha256 values itself, so the body can be streamed.
_S3_PAYLOAD_HASH = re.compile(rb"[0-9a-f]{64}|UNSIGNED-PAYLOAD|STREAMING-UNSIGNED-PAYLOAD-TRAILER")


class AwsGrant(AuthStrippingGrant):
    signs_request = True

    def __init__(self, credential: Credential | None, aws: Aws, key_id: bytes, secret_key: bytes, token: bytes) -> None:
        self._is_s3 = aws.service in ("s3", "s3-outposts", "s3-object-lambda")
        super().__init__(
            credential,
            _SIGNATURE_HEADERS,
            (*_SIGNATURE_PARAMETERS, "Expires") if self._is_s3 else _SIGNATURE_PARAMETERS,
        )
        self._aws = aws
        self._credentials_provider = auth.AwsCredentialsProvider.new_static(
            validate_header_value(key_id).decode(), secret_key.decode(), validate_header_value(token).decode() or None
        )

    def needs_digest(self, request: HttpAction) -> bool:
        return not self._is_s3 and not request.headers.get(_PAYLOAD_HASH_HEADER, b"").startswith(b"STREAMING-")

    def add_credential(self, request: HttpAction, body_sha256: bytes | None) -> None:
        headers = request.headers
        declared_hash = headers.pop(_PAYLOAD_HASH_HEADER, None)
        if body_sha256 is not None:
            payload_hash = body_sha256.hex()
        elif self._is_s3 and (declared_hash is None or _S3_PAYLOAD_HASH.fullmatch(declared_hash)):
            payload_hash = (declared_hash or b"UNSIGNED-PAYLOAD").decode()
        else:
            raise ActionRefusedError(
                Reason.MALFORMED,
                "This x-amz-content-sha256 cannot be signed again. Send the body's SHA-256 or, to S3, "
                "UNSIGNED-PAYLOAD: turn off the SDK's signing of each chunk.",
            )
        request.target = self._canonicalize_target(request.target)
        if b"host" in headers:
            headers[b"host"] = request.destination.authority.encode()
        try:
            # Sign only headers that proxies do not modify. They include all that AWS requires.
            signed_headers = [
                (name.decode(), value.decode())
                for name, value in headers.items()
                if name.startswith(b"x-amz-") or name in (b"content-type", b"content-md5")
            ]
            signed_headers.append(("host", request.destination.authority))
            message = http.HttpRequest(request.method, request.target, http.HttpHeaders(signed_headers))
            # With static keys the future is complete at once.
            auth.aws_sign_request(
                message,
                self._build_signing_config(payload_hash, include_hash_header=self._is_s3 or declared_hash is not None),
            ).result()
        except ValueError, RuntimeError, AwsCrtError:
            raise ActionRefusedError(
                Reason.MALFORMED, "The request's target or x-amz- headers cannot be signed."
            ) from None
        for name, value in list(message.headers)[len(signed_headers) :]:
            headers[name.lower().encode()] = value.encode()

    def _canonicalize_target(self, target: str) -> str:
        """Return `target` in the encoding that AWS verifies, which is both signed and sent."""
        path, separator, query = target.partition("?")
        if self._is_s3:
            path = _normalize_percent_encoding(path, "/")
        pairs = (pair.replace("+", " ").split("=", 1) for pair in query.split("&") if pair)
        return path + separator + "&".join("=".join(map(_normalize_percent_encoding, pair)) for pair in pairs)

    def _build_signing_config(self, payload_hash: str, *, include_hash_header: bool) -> auth.AwsSigningConfig:
        header_types = auth.AwsSignedBodyHeaderType
        return auth.AwsSigningConfig(
            credentials_provider=self._credentials_provider,
            region=self._aws.region,
            service=self._aws.service,
            use_double_uri_encode=not self._is_s3,
            should_normalize_uri_path=not self._is_s3,
            signed_body_value=payload_hash,
            signed_body_header_type=header_types.X_AMZ_CONTENT_SHA_256 if include_hash_header else header_types.NONE,
        )


def _normalize_percent_encoding(text: str, safe: str = "") -> str:
    return quote(unquote_to_bytes(text.encode("latin-1")), safe=safe)


async def create_grant(grant_request: GrantRequest, aws: Aws) -> AwsGrant:
    key_id = grant_request.register_secret(grant_request.get_field(aws.access_key_id_key), "id")
    # Vault's AWS engine uses both names.
    tokens = (
        grant_request.get_field(name) for name in ("session_token", "security_token") if name in grant_request.fields
    )
    if token := next(filter(None, tokens), b""):
        grant_request.register_secret(token, "token")
        # S3's SignatureDoesNotMatch response echoes the canonical request as space-separated hex.
        grant_request.register_secret(token.hex(" ").encode(), "token-bytes")
    return AwsGrant(grant_request.credential, aws, key_id, grant_request.get_secret(), token)


KIND = GrantFactory(create_grant)
