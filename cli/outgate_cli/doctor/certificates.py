"""Checks of the issuer and expiry of the CA and of review's serving certificate."""

from base64 import b64decode
from collections.abc import Iterator
from datetime import UTC, datetime

from cryptography import x509
from cryptography.exceptions import InvalidSignature

from outgate.checks import Check, create_failed_check, create_ok_check, create_warning_check
from outgate_cli.doctor.api import DoctorClient

_RENEWAL_HINT = "The operator, or cert-manager, renews it within a minute. If not, its log has the cause."
# Renewal happens well before the remaining validity falls to this fraction.
_MIN_REMAINING_FRACTION = 1 / 5


def check_certificates(api: DoctorClient, namespace: str, bundles: set[str]) -> Iterator[Check]:
    """Check against `bundles`, the webhooks' `caBundle`s. The admission check covers the operator's certificate."""
    try:
        trusted = [x509.load_pem_x509_certificates(b64decode(bundle)) for bundle in bundles]
    except ValueError:
        yield create_failed_check("CA", "A webhook has no usable caBundle.", _RENEWAL_HINT)
        return
    if not trusted:
        return
    yield _check_expiry("CA", max((ca for cas in trusted for ca in cas), key=lambda ca: ca.not_valid_after_utc))
    name, secret = "review's certificate", api.get_or_none(f"/api/v1/namespaces/{namespace}/secrets/outgate-review-tls")
    try:
        chain = x509.load_pem_x509_certificates(b64decode((secret or {})["data"]["tls.crt"]))
    except KeyError, ValueError:
        fix = f"Delete it if it is there. {_RENEWAL_HINT}"
        yield create_failed_check(name, "The Secret outgate-review-tls is missing or damaged.", fix)
        return
    if all(any(_is_issued_by(certificate, ca) for certificate in chain for ca in cas) for cas in trusted):
        yield _check_expiry(name, chain[0])
    else:
        yield create_failed_check(name, "It is not from the CA that sidecars are given.", _RENEWAL_HINT)


def _is_issued_by(certificate: x509.Certificate, ca: x509.Certificate) -> bool:
    try:
        certificate.verify_directly_issued_by(ca)
    except ValueError, TypeError, InvalidSignature:
        return False
    return True


def _check_expiry(name: str, certificate: x509.Certificate) -> Check:
    expires = certificate.not_valid_after_utc
    remaining_fraction = (expires - datetime.now(UTC)) / (expires - certificate.not_valid_before_utc)
    if remaining_fraction > _MIN_REMAINING_FRACTION:
        return create_ok_check(name, f"Valid until {expires:%Y-%m-%d}.")
    fix = "Delete its Secret, so that a new one is issued."
    return (
        create_warning_check(name, f"It ends on {expires:%Y-%m-%d}.", fix)
        if remaining_fraction > 0
        else create_failed_check(name, "It has expired.", fix)
    )
