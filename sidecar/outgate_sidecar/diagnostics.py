"""`outgate doctor`'s checks of one pod. They run as a second process in the sidecar's container, with its identity."""

import asyncio
import socket
from collections.abc import AsyncIterator
from pathlib import Path

import aiohttp
import msgspec
from prometheus_client.parser import text_string_to_metric_families

from outgate.checks import Check, create_failed_check, create_ok_check, create_warning_check
from outgate.loader.compiler import compile_policy
from outgate.model.spec import Spec
from outgate.pod import CAPTURE_PORT, CAPTURE_PROBE_ADDRESS, METRICS_PORT, ServiceEndpoint, SidecarSettings
from outgate.wire import MAX_MESSAGE_BYTES, feed
from outgate_sidecar.credentials.diagnostics import check_vault
from outgate_sidecar.links.connection import CONNECT_TIMEOUT_SECONDS, create_link_context
from outgate_sidecar.net.synthetic_addresses import detect_address_prefix

_REPLACE_POD_FIX = "Replace the pod."
_UNSTORED_WARNING_THRESHOLD = 1000


async def check_pod(settings: SidecarSettings) -> AsyncIterator[Check]:
    yield _check_capture()
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=CONNECT_TIMEOUT_SECONDS)) as http:
        assert settings.feed
        gauges, envelope, review = await asyncio.gather(
            _fetch_gauges(http),
            _fetch_envelope(http, settings.feed, settings.policy),
            _check_reachable(http, settings.review),
        )
    yield envelope if isinstance(envelope, Check) else _check_policy_link(envelope, gauges)
    yield review or _check_review_link(gauges)
    if gauges.get("outgate_halted"):
        fix = "`outgate sessions show` and `outgate lock --list` say why. A lapsed lease ends when both links are back."
        yield create_failed_check(
            "session", "Everything is denied: it is locked, revoked or expired, or a lease has lapsed.", fix
        )
    if isinstance(envelope, Check) or envelope.locked:
        yield create_warning_check(
            "Vault", "Not checked, because the policy is unavailable.", "Fix the above, and run this again."
        )
    else:
        async for check in check_vault(
            settings.vault, compile_policy(msgspec.json.decode(envelope.manifest, type=Spec))
        ):
            yield check


def _check_capture() -> Check:
    """Probe one redirect rule, which suffices because the ruleset loads atomically. TTL 1 stops at the first router."""
    prefix = detect_address_prefix()
    hop_limit = (socket.IPPROTO_IPV6, socket.IPV6_UNICAST_HOPS) if prefix else (socket.IPPROTO_IP, socket.IP_TTL)
    with socket.socket(socket.AF_INET6 if prefix else socket.AF_INET) as probe:
        probe.setsockopt(*hop_limit, 1)
        probe.settimeout(2)
        try:
            probe.connect((prefix + CAPTURE_PROBE_ADDRESS, CAPTURE_PORT))
        except OSError:
            detail = "The pod's traffic does not reach the sidecar, so the agent may be unconfined."
            return create_failed_check(
                "capture", detail, "Delete the pod now, and find out what changed its nftables rules."
            )
    return create_ok_check("capture", "The rules are in force.")


async def _fetch_gauges(http: aiohttp.ClientSession) -> dict[str, float]:
    try:
        async with http.get(f"http://127.0.0.1:{METRICS_PORT}/metrics") as response:
            families = text_string_to_metric_families(await response.text())
    except aiohttp.ClientError, OSError:
        return {}
    return {sample.name: sample.value for family in families for sample in family.samples}


async def _fetch_envelope(http: aiohttp.ClientSession, link: ServiceEndpoint, policy: str) -> feed.Envelope | Check:
    try:
        headers = {"Authorization": f"Bearer {Path(link.token_file).read_text().strip()}"}
        url = link.url + feed.PATH.format(policy=policy)
        async with http.ws_connect(
            url, headers=headers, ssl=create_link_context(link), max_msg_size=MAX_MESSAGE_BYTES
        ) as connection:
            return msgspec.json.decode(
                await connection.receive_bytes(timeout=CONNECT_TIMEOUT_SECONDS), type=feed.Envelope
            )
    except (aiohttp.ClientError, aiohttp.WSMessageTypeError, OSError) as error:
        return _describe_link_failure("link to the operator", link, error)


async def _check_reachable(http: aiohttp.ClientSession, link: ServiceEndpoint) -> Check | None:
    """Return None if `link` responds. No token is sent, because review would treat it as the sidecar's own link."""
    try:
        async with http.head(link.url, ssl=create_link_context(link)):
            return None
    except (aiohttp.ClientError, OSError) as error:
        return _describe_link_failure("link to review", link, error)


def _describe_link_failure(name: str, link: ServiceEndpoint, error: Exception) -> Check:
    """Return a failed check without aiohttp's message, which can quote the Authorization header."""
    match error:
        case aiohttp.ClientSSLError():
            return create_failed_check(
                name, f"The certificate of {link.url} is not from a CA that this pod knows.", _REPLACE_POD_FIX
            )
        case aiohttp.WSServerHandshakeError(status=401):
            return create_failed_check(
                name, "The pod's token is refused. Its service account may have been replaced.", _REPLACE_POD_FIX
            )
        case aiohttp.WSServerHandshakeError(status=status):
            return create_failed_check(name, f"{link.url} answered {status}.", "Run `outgate doctor` with no pod.")
    fix = "Run `outgate doctor` with no pod. If that passes, let this pod's NetworkPolicies reach DNS and Outgate."
    return create_failed_check(name, f"{link.url} cannot be reached ({type(error).__name__}).", fix)


def _check_policy_link(envelope: feed.Envelope, gauges: dict[str, float]) -> Check:
    name = "link to the operator"
    if envelope.locked:
        detail = "The policy is locked, invalid or deleted, or no longer lists this pod's service account."
        return create_failed_check(name, detail, "See `kubectl get agentpolicies -o wide` in this namespace.")
    if (enforced_generation := int(gauges.get("outgate_policy_generation", 0))) != envelope.generation:
        detail = f"The policy is at generation {envelope.generation}, and the sidecar at {enforced_generation}."
        return create_warning_check(name, detail, "If that lasts a minute, read the sidecar's log.")
    return create_ok_check(name, f"The sidecar enforces generation {enforced_generation} of the policy.")


def _check_review_link(gauges: dict[str, float]) -> Check:
    name = "link to review"
    if not gauges.get("outgate_review_up"):
        return create_failed_check(
            name, "Review can be reached, but the sidecar has no link.", "Read the sidecar's log and review's."
        )
    if (unstored_count := int(gauges["outgate_unstored_records"])) > _UNSTORED_WARNING_THRESHOLD:
        return create_warning_check(
            name, f"{unstored_count} records are not stored yet.", "Check the speed of review's database."
        )
    return create_ok_check(name, "Linked, and review is taking its records.")
