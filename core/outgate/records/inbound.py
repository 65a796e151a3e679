"""The record of an inbound port that audit mode found in use, from which `suggest` writes `inbound.ports`."""

from outgate import events


def create_inbound_intent(port: int, generation: int) -> events.Intent:
    """Return the record of an inbound connection to a port that only audit mode keeps open."""
    return events.Intent(
        f"inbound connection to port {port}", None, None, generation=generation, facts={"inbound": port}
    )


def get_inbound_port(event: events.Intent | events.Refused) -> int | None:
    """Return the port of a record from `create_inbound_intent`, or None for any other."""
    port = (event.facts or {}).get("inbound")
    return port if isinstance(port, int) else None
