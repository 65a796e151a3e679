"""The fields that all rules share, and the `git` block of HTTP and SSH rules."""

from typing import Annotated

from msgspec import field

from outgate.model.approvals import ApprovalGrant
from outgate.model.base import Class, Duration, Effect, Model, Name, doc
from outgate.model.containment import RuleLimit, StoreName


class GitSpec(Model, frozen=True):
    repos: Annotated[tuple[str, ...], doc("Repositories, such as acme/widget or acme/*.")]
    fetch: Annotated[bool, doc("Permit clone and fetch.")] = False
    push: Annotated[tuple[str, ...], doc("Refs that may be updated, such as refs/heads/agent/**.")] = ()
    delete: Annotated[bool, doc("Permit deleting those refs, and moving tags.")] = False
    tags: Annotated[bool, doc("Permit new tags: any, or those that push lists under refs/tags/.")] = False
    push_options: Annotated[tuple[str, ...], doc("Values of git push -o that may be sent. A final * is any text.")] = ()
    paths: Annotated[
        tuple[str, ...], doc("A push that changes other files is held. Default: all but CI configuration.")
    ] = ()
    force: Annotated[bool, doc("Permit rewriting a branch that has commits which this task did not push.")] = False


class RuleSpec(Model, frozen=True, kw_only=True):
    name: Annotated[Name, doc("The name that refusals, cards, records and metrics show.")]
    hosts: Annotated[tuple[str, ...], doc("name, name:port, *.name, *, an IP address or a CIDR.")] = ()
    effect: Annotated[Effect, doc("A matching deny always wins. Otherwise the first match decides.")] = Effect.ALLOW
    class_: Annotated[Class | None, doc("Required unless the rule permits only reads, or denies.")] = field(
        default=None, name="class"
    )
    networks: Annotated[tuple[str, ...], doc("Private CIDRs that a wildcard host may resolve to.")] = ()
    hold: Annotated[Duration | None, doc("Replaces approvals.hold for this rule.")] = None
    approval_grant: Annotated[
        ApprovalGrant | None, doc("Lets an approver cover further actions with the same target and guarded values.")
    ] = None
    labels: Annotated[tuple[Name, ...], doc("Labels that a response permanently gives the session.")] = ()
    trusted: Annotated[bool, doc("A response does not give the session the label untrusted.")] = False
    accepts: Annotated[tuple[Name, ...], doc("Labels whose data this rule's hosts may be sent.")] = ()
    group: Annotated[
        Name | None, doc("A second name, for flows and tasks. A group's rules share the count of limit.")
    ] = None
    limit: Annotated[RuleLimit | None, doc("How many actions the rule permits.")] = None
    store: Annotated[
        StoreName | None, doc("A memory or queue: a write leaves the session's labels on it for later readers.")
    ] = None

    def get_credential_names(self) -> tuple[str, ...]:
        """Return the value of `credential`, which only some protocols' rules have, as a tuple."""
        names: str | tuple[str, ...] = getattr(self, "credential", None) or ()
        return (names,) if isinstance(names, str) else names


class TcpRule(RuleSpec, frozen=True, kw_only=True):
    pass
