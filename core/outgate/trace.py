"""The provenance of a session's labels and an action's values. It is shown to approvers, and affects no decision."""

import msgspec


class LabelSource(msgspec.Struct, frozen=True, omit_defaults=True):
    """A response or other input that added a label. `via` lists the stores that it passed through, oldest first."""

    source: str
    session: str = ""
    time: float = 0.0
    via: tuple[str, ...] = ()

    def __str__(self) -> str:
        return ", then ".join([f"{self.source} in session {self.session}" if self.via else self.source, *self.via])


class ValueProvenance(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The provenance of one value of an action. `field` is set if a guard names it. `sentence` is a description.

    `excerpt` is the untrusted text around the value, and `markers` names the suspicious patterns in that text.
    """

    value: str
    sentence: str
    field: str = ""
    vouched: bool = False
    origin: LabelSource | None = None
    labels: tuple[str, ...] = ()
    excerpt: str = ""
    markers: tuple[str, ...] = ()


class Trace(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """`labels` has the first source of each label. `flows` and `signals` are those that made the decision stricter."""

    labels: dict[str, LabelSource] = {}
    values: tuple[ValueProvenance, ...] = ()
    flows: tuple[str, ...] = ()
    signals: tuple[str, ...] = ()


class GuardedValue(msgspec.Struct, frozen=True):
    """A value of a guarded field, and the source that vouches for it, if any."""

    field: str
    value: str
    voucher: str | None
