"""Looks up SRV records, and MongoDB's TXT options, for the hosts that `tcp` rules name exactly.

No text of the agent's goes upstream: a query's name is built from `SERVICES` and a host of the policy. A host that only
a wildcard matches is the agent's choice, and is not looked up. Answers are cached, which bounds what the timing of
queries can signal.
"""

import asyncio
import logging
import re
import time

import dns.exception
import dns.rdata
import dns.rdatatype
import dns.rrset

from outgate_sidecar.net.synthetic_addresses import SyntheticAddressMap
from outgate_sidecar.session.session import Session

log = logging.getLogger(__name__)

SERVICES = ("_mongodb._tcp.", "_mysqlx._tcp.", "_mysql._tcp.", "_ldap._tcp.", "_xmpp-client._tcp.")
CACHE_SECONDS = 30
LOOKUP_TIMEOUT_SECONDS = 4
"""Limit: The sidecar's own lookup of an SRV or TXT record. Beyond it, the agent gets SERVFAIL."""

# Other TXT records are free text, which would reach the agent without labelling its session.
_MONGODB_OPTIONS = re.compile(rb"(?:(?:authSource|replicaSet|loadBalanced)=[\w.$%-]{1,128}(?:&|\Z))+", re.IGNORECASE)

type Records = list[dns.rdata.Rdata]


class ServiceRecordResolver:
    def __init__(self, session: Session, address_map: SyntheticAddressMap) -> None:
        self._session, self._address_map = session, address_map
        self._lookups: dict[tuple[str, int], tuple[float, asyncio.Task[Records | None]]] = {}
        self._has_logged_hint = False

    def start_lookup(self, question: dns.rrset.RRset) -> asyncio.Task[Records | None] | None:
        """Return the shared lookup for `question`, or None if it is not forwarded. A failed lookup's result is None."""
        if question.rdtype not in (dns.rdatatype.SRV, dns.rdatatype.TXT) or self._session.get_halt_decision():
            return None
        name, policy = question.name.to_text(omit_final_dot=True).lower(), self._session.policy
        service = next(filter(name.startswith, SERVICES), None) if question.rdtype == dns.rdatatype.SRV else ""
        if service is None:
            return None
        host = self._address_map.remove_search_domain(name.removeprefix(service), policy)
        patterns = [pattern for rule in policy.rules["tcp"] if not rule.denies for pattern in rule.hosts]
        if not any(pattern.host == host and not pattern.wildcard for pattern in patterns):
            if service and not self._has_logged_hint:
                self._has_logged_hint = True
                log.warning("an SRV query got no answer: a tcp rule must name its host without a wildcard")
            return None
        now, key = time.monotonic(), (service + host, question.rdtype)
        self._lookups = {key: entry for key, entry in self._lookups.items() if now < entry[0]}
        if key not in self._lookups:
            task = asyncio.create_task(_resolve_records(key[0], question.rdtype))
            task.add_done_callback(lambda _: self._shorten_failure(key, task))
            self._lookups[key] = now + CACHE_SECONDS, task
        return self._lookups[key][1]

    def _shorten_failure(self, key: tuple[str, int], task: asyncio.Task[Records | None]) -> None:
        if not task.cancelled() and task.result() is None:
            self._lookups[key] = time.monotonic() + LOOKUP_TIMEOUT_SECONDS, task


async def _resolve_records(name: str, record_type: dns.rdatatype.RdataType) -> Records | None:
    from dns import asyncresolver, resolver

    try:
        answer = await asyncresolver.resolve(f"{name}.", record_type, lifetime=LOOKUP_TIMEOUT_SECONDS)
    except resolver.NXDOMAIN, resolver.NoAnswer:
        return []
    except dns.exception.DNSException as error:
        log.warning("cannot look up %s: %s", name, type(error).__name__)
        return None
    is_srv = record_type == dns.rdatatype.SRV
    return [record for record in answer if is_srv or _MONGODB_OPTIONS.fullmatch(b"".join(record.strings))]
