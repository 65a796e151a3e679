"""The database schema. Free text is always in a JSON column, since PostgreSQL's text type cannot contain NUL.

A column `mac` authenticates the columns of its row that grant something: see `row_authentication`.
"""

from typing import Any

import msgspec
import sqlalchemy as sa

from outgate.events import UsageCounts
from outgate.model_usage import UsageTotals
from outgate.task import Task, TaskStatus
from outgate.trace import LabelSource
from outgate_review.schemas import ApprovalRequest, Attribution, ExecutionStatus, HistoryEntry, User, Vote, Workload

REVISION = "0012"


class JsonColumn(sa.TypeDecorator[Any]):
    impl = sa.Text
    cache_ok = True

    def __init__(self, kind: Any) -> None:
        super().__init__()
        self.kind = kind

    def process_bind_param(self, value: Any, dialect: sa.Dialect) -> str | None:
        return None if value is None else msgspec.json.encode(value).decode()

    def process_result_value(self, value: str | None, dialect: sa.Dialect) -> Any:
        return None if value is None else msgspec.json.decode(value, type=self.kind)


def contains_field(column: sa.ColumnElement[Any], **field: str | None) -> sa.ColumnElement[bool]:
    """Match a `JsonColumn` that has this field and value. Text in a string cannot match, as its quotes are escaped."""
    return sa.cast(column, sa.Text).contains(msgspec.json.encode(field)[1:-1].decode(), autoescape=True)


def _define_required(name: str, kind: Any, **options: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False, **options)


def _define_key(name: str, kind: Any = sa.Text) -> sa.Column[Any]:
    return sa.Column(name, kind, primary_key=True)


class TaskRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    """`reporters` has the session that reported each label, or "" if several did.

    `holders` has each lease under which the task is cached, and whether that copy is current.
    """

    owner: str = ""
    status: TaskStatus = "active"
    labels: dict[str, LabelSource] = {}
    reporters: dict[str, str] = {}
    holders: dict[str, bool] = {}


metadata = sa.MetaData()

sessions = sa.Table(
    "sessions",
    metadata,
    _define_key("id"),
    _define_required("family", sa.Text, index=True),
    _define_required("namespace", sa.Text),
    _define_required("policy", sa.Text),
    _define_required("workload", JsonColumn(Workload)),
    _define_required("task", JsonColumn(Task)),
    _define_required("started", sa.Double, index=True),
    _define_required("last_active", sa.Double),
    _define_required("stored", sa.BigInteger, default=0),
    # The size of its records and cards. Retention resets it.
    _define_required("bytes", sa.BigInteger, server_default="0"),
    # The number of its current chain, and how many of its records are in `blocks`.
    _define_required("chain", sa.BigInteger, default=0),
    _define_required("indexed", sa.BigInteger, default=0),
    _define_required("closed", sa.Boolean, default=False),
    _define_required("labels", JsonColumn(dict[str, LabelSource]), default={}),
    _define_required("spent", JsonColumn(UsageCounts), default={}),
    # The time of the lock or revocation that its sidecar last acknowledged.
    sa.Column("acknowledged_order", sa.Double),
    # The last record that retention has signed as pruned, until all of them are deleted.
    sa.Column("pruning_until", sa.BigInteger),
    # The time at which retention last saw its sidecar connected.
    sa.Column("last_linked", sa.Double),
    sa.Index("ix_sessions_scope", "namespace", "policy"),
)

# The combined labels and usage of each job. A pod outside a Job has no row.
families = sa.Table(
    "families",
    metadata,
    _define_key("id"),
    _define_required("started", sa.Double),
    _define_required("labels", JsonColumn(dict[str, LabelSource]), default={}),
    _define_required("spent", JsonColumn(UsageCounts), default={}),
    _define_required("unclosed", sa.Boolean, default=False),
)

# `workload` is namespace/serviceAccount. `entries` is encrypted.
tasks = sa.Table(
    "tasks",
    metadata,
    _define_key("id"),
    _define_required("workload", sa.Text),
    _define_required("record", JsonColumn(TaskRecord)),
    sa.Column("entries", sa.LargeBinary),
    _define_required("drop_at", sa.Double, index=True),
)

task_leases = sa.Table("task_leases", metadata, _define_key("id"), _define_required("drop_at", sa.Double, index=True))

# `counts` is keyed by the Unix time at which a count expires.
budgets = sa.Table(
    "budgets",
    metadata,
    _define_key("id"),
    _define_required("counts", JsonColumn(dict[int, int])),
    _define_required("drop_at", sa.Double, index=True),
)

# One row for each sidecar process, hour and model.
model_usage = sa.Table(
    "model_usage",
    metadata,
    _define_key("id"),
    _define_required("session", sa.Text, index=True),
    *(_define_required(name, sa.Text) for name in ("namespace", "policy", "model")),
    _define_required("hour", sa.BigInteger, index=True),
    *(_define_required(name, sa.BigInteger) for name in UsageTotals.__struct_fields__),
    _define_required("drop_at", sa.Double, index=True),
)

# `stamp` is a random version identifier. Unlike a counter, it cannot repeat after the database is restored.
stores = sa.Table(
    "stores",
    metadata,
    _define_key("id"),
    _define_required("namespace", sa.Text, index=True),
    _define_required("stamp", sa.Text),
    _define_required("written", sa.BigInteger, default=0),
)

# Unreviewed writes. `many` is the number of writes that were merged into the row.
writes = sa.Table(
    "writes",
    metadata,
    _define_key("store"),
    _define_key("number", sa.BigInteger),
    _define_required("many", sa.BigInteger),
    _define_required("session", sa.Text),
    _define_required("time", sa.Double),
    _define_required("target", JsonColumn(str)),
    _define_required("labels", JsonColumn(dict[str, LabelSource])),
    _define_required("encrypted", sa.LargeBinary),
)

write_texts = sa.Table(
    "write_texts",
    metadata,
    _define_key("store"),
    _define_key("number", sa.BigInteger),
    _define_required("drop_at", sa.Double, index=True),
    _define_required("encrypted", sa.LargeBinary),
)

revocations = sa.Table(
    "revocations", metadata, _define_key("family"), _define_required("given", JsonColumn(Attribution))
)

# One row for each user's lock on a scope. `rights_namespace` is empty if it was set with cluster-wide rights.
locks = sa.Table(
    "locks",
    metadata,
    _define_key("namespace"),
    _define_key("policy"),
    _define_key("holder"),
    _define_required("given", JsonColumn(Attribution)),
    _define_required("rights_namespace", sa.Text),
)

# Each row is a range of records, exactly as the sidecar sealed them.
records = sa.Table(
    "records",
    metadata,
    _define_key("session"),
    _define_key("last", sa.BigInteger),
    _define_required("first", sa.BigInteger),
    _define_required("chain", sa.BigInteger),
    *(_define_required(name, sa.LargeBinary) for name in ("base", "hash", "signature", "frames")),
)

# `opening`, `receipt` and the ledger's single `line` are signed. The other columns are only for lookups.
chains = sa.Table(
    "chains",
    metadata,
    sa.Column("number", sa.BigInteger, primary_key=True, autoincrement=False),
    _define_required("session", sa.Text, index=True),
    _define_required("namespace", sa.Text),
    _define_required("started", sa.Double),
    _define_required("pruned", sa.Boolean, default=False),
    _define_required("opening", sa.LargeBinary),
    _define_required("receipt", sa.LargeBinary),
)

ledger = sa.Table("ledger", metadata, _define_key("id", sa.Integer), _define_required("line", sa.LargeBinary))

# The search index. A row is the page of records after `number`, up to `last`, which `secret` unseals.
blocks = sa.Table(
    "blocks",
    metadata,
    _define_key("session"),
    _define_key("number", sa.BigInteger),
    _define_required("namespace", sa.Text),
    _define_required("started", sa.Double),
    _define_required("ended", sa.Double),
    _define_required("packed", sa.LargeBinary),
    _define_required("last", sa.BigInteger, server_default="0"),
    sa.Column("secret", sa.LargeBinary),
    sa.Index("ix_blocks_order", "ended", "session", "number"),
)

policy_versions = sa.Table(
    "policy_versions",
    metadata,
    _define_key("namespace"),
    _define_key("sha256"),
    _define_required("policy", sa.Text),
    _define_required("stored", sa.Double, index=True),
    _define_required("packed", sa.LargeBinary),
)

approvals = sa.Table(
    "approvals",
    metadata,
    _define_key("id"),
    _define_required("session", sa.Text),
    _define_required("namespace", sa.Text),
    _define_required("status", sa.Text),
    _define_required("asked", JsonColumn(ApprovalRequest)),
    _define_required("exact", sa.LargeBinary),
    _define_required("created", sa.Double, index=True),
    _define_required("expires", sa.Double),
    sa.Column("settled", sa.Double, index=True),
    _define_required("comment", JsonColumn(str), default=""),
    _define_required("votes", JsonColumn(tuple[Vote, ...]), default=()),
    sa.Column("fate", JsonColumn(ExecutionStatus)),
    # The sequence number of the intent record that used the approval, until its outcome is stored.
    sa.Column("intent", sa.BigInteger),
    sa.Column("mac", sa.LargeBinary),
    # The isolated task that the action belongs to, if any.
    _define_required("task", sa.Text, server_default=""),
    # The session that may send a deferred request, once one has claimed it. See `db/drafts.py`.
    sa.Column("sender", sa.Text, index=True),
    sa.Index("ix_approvals_expiry", "status", "expires"),
    sa.Index("ix_approvals_listing", "status", "created"),
    sa.Index("ix_approvals_session", "session", "status"),
)

# `usable_until` is only for lookups, and is 0 once the grant is used up or withdrawn.
approval_grants = sa.Table(
    "approval_grants",
    metadata,
    _define_key("approval"),
    _define_required("scope", sa.Text, index=True),
    _define_required("usable_until", sa.Double),
    _define_required("encrypted", sa.LargeBinary),
)

drafts = sa.Table("drafts", metadata, _define_key("approval"), _define_required("encrypted", sa.LargeBinary))

# The card that repeats of a deferred request join, and its encrypted response. See `approvals/draft_keys.py`.
draft_keys = sa.Table(
    "draft_keys",
    metadata,
    _define_key("id"),
    _define_required("approval", sa.Text, index=True),
    sa.Column("result", sa.LargeBinary),
    _define_required("drop_at", sa.Double, index=True),
)

bodies = sa.Table(
    "bodies",
    metadata,
    _define_key("approval"),
    _define_required("drop_at", sa.Double, index=True),
    _define_required("encrypted", sa.LargeBinary),
    _define_required("trace", sa.LargeBinary),
)

# The outbox. A row contains no message: that is built from the approval's state at delivery time.
notices = sa.Table(
    "notices",
    metadata,
    _define_key("approval"),
    _define_key("channel"),
    # The time of the first notification, from which the channel may vote.
    _define_required("start", sa.Double),
    # The approval whose notification represents this row's flood.
    sa.Column("flood", sa.Text, index=True),
    sa.Column("due", sa.Double),
    _define_required("claimed", sa.Double, default=0),
    _define_required("version", sa.Integer, default=0),
    _define_required("tried", sa.Boolean, default=False),
    _define_required("failures", sa.Integer, default=0),
    sa.Column("receipt", sa.Text),
    sa.Column("fault", JsonColumn(str)),
    sa.Column("mac", sa.LargeBinary),
    sa.Index("ix_notices_due", "channel", "due"),
)

history = sa.Table(
    "history",
    metadata,
    _define_key("id", sa.BigInteger().with_variant(sa.Integer, "sqlite")),
    _define_required("time", sa.Double, index=True),
    _define_required("namespace", sa.Text),
    sa.Column("approval", sa.Text, index=True),
    _define_required("entry", JsonColumn(HistoryEntry)),
)

# Hashes of the nonces of received messages, stored for longer than their signatures are valid.
nonces = sa.Table("nonces", metadata, _define_key("hash"), _define_required("drop_at", sa.Double))

logins = sa.Table(
    "logins",
    metadata,
    _define_key("hash"),
    _define_required("person", JsonColumn(User)),
    sa.Column("mac", sa.LargeBinary),
    _define_required("drop_at", sa.Double),
)
