"""Receives the policy and its lease from the operator."""

import logging
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from outgate import events
from outgate.loader.compiler import compile_policy
from outgate.loader.manifests import decode_manifest
from outgate.model.spec import Spec
from outgate.pod import ServiceEndpoint
from outgate.policy.findings import PolicyError
from outgate.secret import Secret
from outgate.wire import policies
from outgate.wire.feed import ENVELOPE_VERSION, FEATURES, PATH, Envelope
from outgate_sidecar.atomic_write import write_atomically
from outgate_sidecar.links.connection import LinkConnection, maintain_connection
from outgate_sidecar.links.lease import LinkLease
from outgate_sidecar.session.session import Session

log = logging.getLogger(__name__)


class PolicyFeedLink:
    def __init__(
        self,
        session: Session,
        policy_name: str,
        on_proxy_login: Callable[[Secret], None],
        on_document: Callable[[bytes], None],
    ) -> None:
        self._policy_name, self._on_document = policy_name, on_document
        self._session = session
        self._lease = LinkLease(session, "policy")
        self._loaded: tuple[int, bool, str, tuple[str, ...]] | None = None
        self._ca, self._proxy_login = "", ""
        self._ca_file: str | None = None
        self._on_proxy_login = on_proxy_login

    async def run(self, link: ServiceEndpoint) -> None:
        self._ca_file = link.ca_file
        await maintain_connection(
            "the operator", link, PATH.format(policy=self._policy_name), self._lease, self._receive_envelopes
        )

    async def _receive_envelopes(self, connection: LinkConnection) -> None:
        async for frame in connection.receive_messages():
            if not self.apply_envelope(msgspec.json.decode(frame, type=Envelope)):
                return

    def apply_envelope(self, envelope: Envelope) -> bool:
        """Return False if `envelope` is stale, in which case the caller reconnects to reach another replica."""
        session = self._session
        if envelope.revision < session.state.policy_revision:
            return False
        self._apply_settings(envelope)
        content = envelope.manifest + envelope.metering + envelope.source
        revision_key = (envelope.revision, envelope.locked, content, envelope.stopped_by)
        if envelope.manifest or envelope.locked:
            if self._loaded != revision_key:
                self._loaded = revision_key
                self._load_policy(envelope)
        elif self._loaded is None or self._loaded[:2] != revision_key[:2]:
            return False
        self._lease.renew(envelope.lease)
        return True

    def _apply_settings(self, envelope: Envelope) -> None:
        if envelope.proxy_login not in ("", self._proxy_login):
            self._proxy_login = envelope.proxy_login
            self._on_proxy_login(Secret(envelope.proxy_login.encode()))
        if self._ca_file and envelope.ca not in ("", self._ca):
            try:
                write_atomically(Path(self._ca_file), envelope.ca.encode())
                self._ca = envelope.ca
            except OSError as error:
                # A full disk must not prevent a lock in this envelope from being applied.
                log.error("cannot save Outgate's CA: %s", error.strerror)

    def _load_policy(self, envelope: Envelope) -> None:
        """Load the manifest, or a locked policy if this sidecar cannot enforce all of it."""
        policy = compile_policy(Spec(locked=True, stopped_by=envelope.stopped_by))
        try:
            if envelope.version > ENVELOPE_VERSION or not FEATURES.issuperset(envelope.requires):
                log.error("the policy needs a newer sidecar, so it is locked here; restart the pod")
            elif not envelope.locked:
                policy = compile_policy(decode_manifest(envelope))
        except (msgspec.DecodeError, PolicyError) as error:
            log.error("this sidecar cannot enforce the policy, so it is locked here; restart the pod: %s", error)
        loaded = events.Loaded(envelope.uid, envelope.generation, envelope.revision, policy.spec.locked)
        if not policy.spec.locked:
            document = policies.encode_document(self._policy_name, envelope.source, policy.spec)
            self._on_document(document)
            ceilings = policies.compute_ceiling_hashes(envelope.source)
            loaded = replace(loaded, sha256=policies.compute_hash(document), mode=policy.spec.mode, ceilings=ceilings)
        self._session.load_policy(policy, loaded)
