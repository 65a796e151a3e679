"""The entry point that `DoctorClient.check_in_container` executes in a container."""

import os
from pathlib import Path

import msgspec

from outgate.checks import Check
from outgate.pod import SETTINGS_VARIABLE, SidecarSettings

_REVIEW_CONFIG = Path("/config/config.yaml")


async def check_component(component: str) -> list[Check]:
    """Run the checks of `component`. Imports are deferred because this process shares the container's memory limit."""
    if component == "sidecar":
        from outgate_sidecar.diagnostics import check_pod

        checks = check_pod(msgspec.json.decode(os.environ[SETTINGS_VARIABLE], type=SidecarSettings))
    else:
        from outgate_review import config, diagnostics

        checks = diagnostics.check_review(config.load_config(_REVIEW_CONFIG))
    return [check async for check in checks]
