"""Results of `outgate doctor`. The sidecar and review print them as JSON, so no field may contain a secret."""

from typing import Literal

import msgspec

CheckStatus = Literal["ok", "warning", "failed"]


class Check(msgspec.Struct, frozen=True):
    """One diagnostic result. `warning` means that a failure is expected later, or that the check could not run."""

    name: str
    result: CheckStatus
    detail: str
    fix: str = ""


def create_ok_check(name: str, detail: str) -> Check:
    return Check(name, "ok", detail)


def create_warning_check(name: str, detail: str, fix: str) -> Check:
    return Check(name, "warning", detail, fix)


def create_failed_check(name: str, detail: str, fix: str) -> Check:
    return Check(name, "failed", detail, fix)
