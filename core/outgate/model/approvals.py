"""The `approvals` and `session` blocks: approvers, timeouts and session conditions."""

from typing import Annotated, Literal

from msgspec import Meta

from outgate.model.base import Duration, Model, Name, doc, parse_duration


class Approvers(Model, frozen=True):
    users: Annotated[tuple[str, ...], doc("People who may answer.")] = ()
    groups: Annotated[tuple[str, ...], doc("Groups whose members may answer.")] = ()

    def __post_init__(self) -> None:
        if not (self.users or self.groups):
            raise ValueError("names nobody, so nobody could answer; list users or groups, or leave approvers out")


class Escalation(Model, frozen=True):
    channel: Annotated[Name, doc("The second channel.")]
    after: Annotated[Duration, doc("How long the first channel has to answer.")]


class ApprovalGrant(Model, frozen=True):
    max_uses: Annotated[int, Meta(ge=1, le=10_000), doc("The most further actions that one approval may cover.")]
    ttl: Annotated[Duration, doc("How long the grant lasts after the approval.")] = "1h"


class Approvals(Model, frozen=True):
    channel: Annotated[Name | None, doc("A channel in the review service's configuration.")] = None
    hold: Annotated[Duration, doc("How long a held HTTP request waits before it gets 428.")] = "25s"
    expires_after: Annotated[Duration, doc("When an unanswered or unused approval expires.")] = "15m"
    approvers: Annotated[Approvers | None, doc("Narrows who may answer for this namespace.")] = None
    quorum: Annotated[int, Meta(ge=1, le=10), doc("How many distinct people must approve.")] = 1
    exclude_principal: Annotated[bool, doc("The task's own principal may not approve.")] = False
    escalation: Annotated[Escalation | None, doc("Ask a second channel if nobody answers.")] = None
    on_deny: Annotated[Literal["refuse", "endSession"], doc("endSession also revokes the session on a denial.")] = (
        "refuse"
    )

    def __post_init__(self) -> None:
        if self.approvers and not self.approvers.groups and self.quorum > len(set(self.approvers.users)):
            raise ValueError(f"a quorum of {self.quorum} can never be met; add approvers, or lower quorum")
        if self.escalation and parse_duration(self.escalation.after) >= parse_duration(self.expires_after):
            raise ValueError(
                f"escalation.after ({self.escalation.after}) must be less than expiresAfter ({self.expires_after}), "
                "or the second channel is never asked"
            )


class SessionSpec(Model, frozen=True):
    approval: Annotated[
        Literal["none", "required"], doc("required: a person admits each pod before its first action.")
    ] = "none"
    expires_after: Annotated[Duration | None, doc("How long the session may act. Default: never.")] = None
    isolation: Annotated[
        Literal["session", "perTask"], doc("perTask keeps labels and vouched values apart for each task.")
    ] = "session"
    task: Annotated[
        Literal["optional", "required"], doc("required: an action with no task is refused, except a handshake.")
    ] = "optional"
    taskless_rules: Annotated[
        tuple[Name, ...], doc("Rules for traffic that has no task, as at start-up. No flow holds such a read.")
    ] = ()
