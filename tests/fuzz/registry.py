"""The registry of fuzz targets. A target takes bytes, and raises only if it has found a bug."""

from collections.abc import Callable

TARGETS: dict[str, tuple[Callable[[bytes], None], list[bytes]]] = {}


def register_target(*seeds: str | bytes):
    def register(function):
        TARGETS[function.__name__] = function, [seed if isinstance(seed, bytes) else seed.encode() for seed in seeds]
        return function

    return register


def split_fields(data: bytes, count: int) -> list[bytes]:
    """Split `data` at its first newlines into exactly `count` fields."""
    return [*data.split(b"\n", count - 1), *[b""] * count][:count]


def decode_text(data: bytes) -> str:
    return data.decode(errors="replace")
