"""The `spec` of a `ClusterAgentPolicy`: a ceiling that no policy under it can exceed."""

from collections.abc import Mapping
from typing import Annotated, Literal

from msgspec import Meta

from outgate.model.approvals import Approvers
from outgate.model.base import Class, Model, doc
from outgate.model.containment import Budget, Flow, SharedBudget
from outgate.model.prices import ModelPrice

CEILING_KIND = "ClusterAgentPolicy"
CEILING_PLURAL = "clusteragentpolicies"
# The name prefix of each rule and flow that a ceiling adds.
CEILING_PREFIX = "ceiling."


class LabelRequirement(Model, frozen=True):
    key: Annotated[str, doc("A label of the namespace.")]
    operator: Annotated[Literal["In", "NotIn", "Exists", "DoesNotExist"], doc("How the label is tested.")]
    values: Annotated[tuple[str, ...], doc("For In and NotIn.")] = ()

    def matches_labels(self, labels: Mapping[str, str]) -> bool:
        is_present = labels.get(self.key) in self.values if self.values else self.key in labels
        return is_present == (self.operator in ("In", "Exists"))


class LabelSelector(Model, frozen=True):
    match_labels: Annotated[dict[str, str], doc("Labels that the namespace has.")] = {}  # noqa: RUF012
    match_expressions: Annotated[tuple[LabelRequirement, ...], doc("Tests that the namespace passes.")] = ()

    def matches_labels(self, labels: Mapping[str, str]) -> bool:
        return self.match_labels.items() <= labels.items() and all(
            expression.matches_labels(labels) for expression in self.match_expressions
        )


class CredentialHosts(Model, frozen=True):
    vault_paths: Annotated[tuple[str, ...], Meta(min_length=1), doc("API paths, such as kv/data/shared/github.")]
    hosts: Annotated[
        tuple[str, ...], doc("The only hosts that may be sent those secrets. http://name permits cleartext too.")
    ]


class ReadException(Model, frozen=True):
    hosts: Annotated[tuple[str, ...], Meta(min_length=1), doc("The rule's hosts must all be among these.")]
    methods: Annotated[tuple[str, ...] | None, doc("An HTTP rule's methods must be among these. Default: any.")] = None
    paths: Annotated[tuple[str, ...] | None, doc("An HTTP rule's paths must be within these. Default: any.")] = None
    commands: Annotated[
        tuple[str, ...] | None, doc("An SSH rule's commands must be among these, as written. Default: any.")
    ] = None


class RequiredApprovals(Model, frozen=True):
    approvers: Annotated[Approvers | None, doc("Who may answer. A policy can only list fewer of them.")] = None
    quorum: Annotated[int, Meta(ge=1, le=10), doc("The fewest distinct people who must approve.")] = 1
    exclude_principal: Annotated[bool, doc("The task's own principal may never approve.")] = False


class CeilingSpec(Model, frozen=True):
    namespace_selector: Annotated[LabelSelector, doc("Whose policies this limits. Default: every namespace's.")] = (
        LabelSelector()
    )
    denied_hosts: Annotated[
        tuple[str, ...], doc("name, *.name, *, an IP address or a CIDR. Denied on every port and protocol.")
    ] = ()
    allowed_hosts: Annotated[
        tuple[str, ...] | None,
        doc("The only hosts that may be reached, such as *.{namespace}.svc. deniedHosts wins. Default: any."),
    ] = None
    vault_paths: Annotated[
        tuple[str, ...] | None,
        doc("The only API paths that credentials may use, such as kv/data/{namespace}/**. Default: any."),
    ] = None
    vault_roles: Annotated[
        tuple[str, ...] | None, doc("The only values of vault.role, such as {namespace}.*. Default: any.")
    ] = None
    credential_hosts: Annotated[tuple[CredentialHosts, ...], doc("Where the secret at a Vault path may be sent.")] = ()
    approval_above: Annotated[
        Literal["read", "write", "disclose"] | None, doc("Every action of a higher class needs a person's approval.")
    ] = None
    forbid_audit_mode: Annotated[bool, doc("A policy in audit mode is enforced all the same.")] = False
    prices: Annotated[
        tuple[ModelPrice, ...], doc("Prices of models, instead of a policy's and the built-in ones.")
    ] = ()
    read_exceptions: Annotated[
        tuple[ReadException, ...], doc("What a team's rule may call a read although it could write, such as a search.")
    ] = ()
    required_flows: Annotated[
        tuple[Flow, ...], doc("Flows that no policy can turn off. A built-in one needs only its name.")
    ] = ()
    trusted_hosts: Annotated[
        tuple[str, ...], doc("Under requiredFlows, the only hosts whose rules may be trusted or accept untrusted.")
    ] = ()
    required_signals: Annotated[
        tuple[Literal["secrets", "sensitiveValues", "remoteContent"], ...], doc("Signals that no policy can turn off.")
    ] = ()
    required_budget: Annotated[Budget | None, doc("Each policy's budget is at most this.")] = None
    required_budgets: Annotated[tuple[SharedBudget, ...], doc("Each policy has these budgets, or lower ones.")] = ()
    required_approvals: Annotated[RequiredApprovals | None, doc("Who must answer each policy's held actions.")] = None

    @property
    def depends_on_classes(self) -> bool:
        """Whether a policy could avoid a bound by giving a write the class `read`."""
        budgets = (self.required_budget or Budget(), *self.required_budgets)
        return bool(self.approval_above or self.required_flows) or any(budget.write is not None for budget in budgets)


class HostAllowlist(Model, frozen=True):
    """A ceiling's `allowedHosts`, as stored in the spec of a policy that it applies to."""

    ceiling: str
    hosts: tuple[str, ...]
    # Whether the policy would stay within `hosts` by its own rules if it were enforced.
    is_for_audit_mode: bool = False


class ApprovalThreshold(Model, frozen=True):
    """A ceiling's `approvalAbove`, as stored in the spec of a policy that it applies to."""

    ceiling: str
    above: Class
