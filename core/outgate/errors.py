"""Formats an unexpected exception for a log."""

import traceback
from pathlib import PurePath


def describe_error(error: BaseException | None) -> str:
    """Return the exception's type and source location. Its message is omitted, because it may quote a secret."""
    if isinstance(error, BaseExceptionGroup):
        return ", ".join(map(describe_error, error.exceptions))
    frames = traceback.extract_tb(error.__traceback__) if error else []
    location = f" at {PurePath(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
    return type(error).__name__ + location
