"""The containment blocks of a policy: flows, budgets, limits and signals."""

import re
from typing import Annotated, Literal

from msgspec import Meta, field

from outgate.model.base import Class, Duration, Effect, Model, Name, doc
from outgate.model.prices import Dollars

Count = Annotated[int, Meta(ge=0, le=2**53)]
Size = Count | Annotated[str, Meta(pattern=r"^[0-9]{1,15}([kMGT]|[KMGT]i)?$")]
Port = Annotated[int, Meta(ge=1, le=65535)]
StoreName = Annotated[str, Meta(pattern=r"^([a-z0-9][a-z0-9-]{0,62}/)?[A-Za-z0-9][A-Za-z0-9._-]{0,62}$")]


def parse_size(size: Size) -> int:
    """Return a size in bytes. The units are Kubernetes': Mi is 2^20 and M is 10^6."""
    count, unit, binary = re.findall(r"(\d+)([kKMGT]?)(i?)", str(size))[0]
    return int(count) * int((1024 if binary else 1000) ** " KMGT".index(unit.upper() or " "))


class FlowTargets(Model, frozen=True):
    classes: Annotated[tuple[Class, ...], doc("Actions of these classes.")] = ()
    rules: Annotated[tuple[Name, ...], doc("Actions under these rules.")] = ()


class Flow(Model, frozen=True):
    name: Annotated[Name, doc("untrusted-then-act and sensitive-then-sink replace the built-in flows.")]
    after: Annotated[tuple[Name, ...], doc("The flow applies once the session has all of these labels.")] = ()
    to: Annotated[FlowTargets | None, doc("Default: every rule that neither gives nor accepts those labels.")] = None
    effect: Annotated[Effect, doc("approve or deny. allow turns a built-in flow off.")] = Effect.APPROVE


class Budget(Model, frozen=True):
    requests: Annotated[Count | None, doc("Actions of any class.")] = None
    write: Annotated[Count | None, doc("Actions of class write.")] = None
    disclose: Annotated[Count | None, doc("Actions of class disclose.")] = None
    destructive: Annotated[Count | None, doc("Actions of class destructive.")] = None
    bytes_out: Annotated[Size | None, doc("Targets, headers and bodies sent, such as 100Mi.")] = None
    tokens: Annotated[Count | None, doc("Input and output tokens of model calls, including cached ones.")] = None
    cost: Annotated[Dollars | None, doc('US dollars for model calls, as in "5.00".')] = None
    when_spent: Annotated[
        Literal["deny", "approve"],
        doc("approve asks a person for the same amount again, once tokens or cost is spent."),
    ] = "deny"

    def __post_init__(self) -> None:
        if self.when_spent == "approve" and self.tokens is None and self.cost is None:
            raise ValueError("whenSpent applies only to tokens and cost; set one of them")


class SharedBudget(Budget, frozen=True, kw_only=True):
    for_: Annotated[
        Literal["task", "principal", "policy"], doc("What is counted: each task, each principal, or the whole policy.")
    ] = field(name="for")
    per: Annotated[Duration, doc("In any period of this length.")]


class RuleLimit(Model, frozen=True):
    requests: Annotated[Count, doc("How many actions the rule permits.")]
    per: Annotated[Duration | None, doc("In any period of this length. Default: in the whole session.")] = None


class Signals(Model, frozen=True):
    secrets: Annotated[bool, doc("Hold an action that would send something shaped like a secret.")] = True
    sensitive_values: Annotated[bool, doc("Hold one that would send a value from a sensitive response.")] = True
    remote_content: Annotated[bool, doc("Hold one that would publish markup which loads a remote URL.")] = True
