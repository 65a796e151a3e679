"""The `spec` of an `AgentPolicy`."""

from typing import Annotated, Literal

from msgspec import Meta, field

from outgate.model.approvals import Approvals, SessionSpec
from outgate.model.base import Model, doc
from outgate.model.ceiling import ApprovalThreshold, HostAllowlist
from outgate.model.containment import Budget, Flow, SharedBudget, Signals
from outgate.model.credentials import Credential, VaultLogin
from outgate.model.http import HttpRule, UpstreamCA
from outgate.model.inbound import Inbound
from outgate.model.postgres import PostgresRule
from outgate.model.prices import ModelPrice
from outgate.model.rule import TcpRule
from outgate.model.ssh import SshRule

GROUP = "outgate.dev"
VERSION = "v1alpha1"
KIND = "AgentPolicy"
PLURAL = "agentpolicies"

# Marks a field that only a compiled spec has. Validation rejects it in user input, and the CRD omits it.
COMPILED = Meta(extra={"compiled": True}, extra_json_schema={"compiled": True})


class Spec(Model, frozen=True):
    service_accounts: Annotated[
        tuple[str, ...], doc("Who may use the policy. These accounts cannot run a pod without the sidecar.")
    ] = ()
    mode: Annotated[
        Literal["enforce", "audit"],
        doc("audit forwards and records what matches no rule, with no credential."),
    ] = "enforce"
    default_effect: Annotated[
        Literal["deny", "approve"], doc("approve asks a person about an HTTP request that matches no rule.")
    ] = "deny"
    locked: Annotated[bool, doc("Deny everything, and abort open actions.")] = False
    vault: Annotated[VaultLogin | None, doc("How the sidecar logs in to Vault.")] = None
    credentials: Annotated[tuple[Credential, ...], doc("Secrets that the sidecar adds to actions.")] = ()
    http: Annotated[tuple[HttpRule, ...], doc("Rules for HTTP and HTTPS. No match is a denial.")] = ()
    ssh: Annotated[tuple[SshRule, ...], doc("Rules for SSH. No match is a denial.")] = ()
    postgres: Annotated[tuple[PostgresRule, ...], doc("Rules for PostgreSQL. No match is a denial.")] = ()
    tcp: Annotated[tuple[TcpRule, ...], doc("Other protocols, relayed by name and port without inspection.")] = ()
    upstream_ca: Annotated[
        UpstreamCA | None, doc("Trust these CAs and the public ones, wherever no rule has its own upstreamCA.")
    ] = field(default=None, name="upstreamCA")
    inbound: Annotated[Inbound, doc("Who may connect to the agent.")] = Inbound()
    flows: Annotated[tuple[Flow, ...], doc("What a session may do after what it has read.")] = ()
    budget: Annotated[Budget | None, doc("The most that a session, or all pods of a Job, may spend.")] = None
    budgets: Annotated[tuple[SharedBudget, ...], doc("The most that may be spent in a period, on all pods.")] = ()
    prices: Annotated[tuple[ModelPrice, ...], doc("Prices of models, instead of the built-in ones.")] = ()
    signals: Annotated[Signals, doc("Patterns in outgoing data that hold an action.")] = Signals()
    approvals: Annotated[Approvals, doc("Who is asked about a held action.")] = Approvals()
    session: Annotated[SessionSpec, doc("Conditions on each pod's session.")] = SessionSpec()
    ceiling_holds: Annotated[tuple[ApprovalThreshold, ...], COMPILED] = ()
    ceiling_hosts: Annotated[tuple[HostAllowlist, ...], COMPILED] = ()
    # The names of the ceilings because of which `locked` is set.
    stopped_by: Annotated[tuple[str, ...], COMPILED] = ()
