"""The base class of scrubbers."""

from collections.abc import Iterator

from outgate_sidecar.http.scrubbing.resources import ScrubberResources
from outgate_sidecar.http.streams import Headers
from outgate_sidecar.masking.registry import SecretRegistry, StreamMasker


class Scrubber:
    """Masks an unencoded body. Its generators run in order of creation, and may raise `ActionRefusedError`."""

    # Whether the head must wait for the first chunk of output, because the response may still be refused.
    withholds_head = False
    # Whether the output may be compressed, so that it is not added to the response history.
    is_encoded = False

    def __init__(self, masks: SecretRegistry) -> None:
        self._masker = StreamMasker(masks)

    @property
    def has_changed(self) -> bool:
        """Whether the output so far may differ from the input. A subclass must override this to return False."""
        return self._masker.has_masked or type(self) is not Scrubber

    @property
    def withheld_bytes(self) -> int:
        return self._masker.withheld_bytes

    def set_resources(self, resources: ScrubberResources, length: int | None) -> None:
        """Provide what is needed to buffer a large body. `length` is the size of the input, if known."""

    def stop_withholding(self) -> Iterator[bytes]:
        """Yield what was withheld only to keep the response unchanged, because the agent has waited long enough."""
        yield from ()

    def rewrite_head(self, headers: Headers, length: int | None) -> tuple[Headers, int | None]:
        """Return the headers and content length to send to the agent. Called before the first chunk is sent."""
        return headers, length

    def feed(self, data: bytes) -> Iterator[bytes]:
        yield self._masker.feed(data)

    def finish(self) -> Iterator[bytes]:
        yield self._masker.finish()


def remove_headers(headers: Headers, names: frozenset[bytes]) -> Headers:
    return [field for field in headers if field[0].lower() not in names]


# These are invalid once a body has been rewritten.
DIGEST_HEADERS = frozenset({b"content-md5", b"digest", b"content-digest", b"repr-digest"})
