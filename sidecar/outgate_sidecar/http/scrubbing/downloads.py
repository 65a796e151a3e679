"""Recognizes downloads, which clients verify by checksum and which need less masking than an API's responses."""

import re
from functools import lru_cache

from outgate.action import Destination
from outgate.policy.policy import Policy
from outgate_sidecar.http.streams import HeaderBlock
from outgate_sidecar.masking.scope import find_unrelated_credentials

_STRONG_ETAG = re.compile(rb'\r\netag:[ \t]*+"')
_BYTE_RANGES = re.compile(rb"\r\n(?:accept-ranges|content-range):[ \t]*+bytes")
_ARCHIVE_TYPE = re.compile(rb"\r\ncontent-type:[ \t]*+application/(?:x-)?(?:zip|gzip|tar|git-upload-pack-result)\b")


def is_stored_file(method: str, headers: HeaderBlock) -> bool:
    """Whether a response is a file or an archive, so that a token in it is content and was not issued to the sidecar.

    Object stores and file servers send a strong ETag and support byte ranges. An endpoint that issues tokens cannot.
    """
    headers = headers.lower()
    is_object = method == "GET" and _STRONG_ETAG.search(headers) and _BYTE_RANGES.search(headers)
    return bool(is_object or _ARCHIVE_TYPE.search(headers))


@lru_cache(maxsize=64)
def serves_only_packages(policy: Policy, destination: Destination) -> bool:
    """Whether every rule for `destination` is a package preset's, and no credential is sent to its host."""
    from outgate.presets.packages import are_download_paths

    return len(find_unrelated_credentials(policy, destination.host)) == len(policy.spec.credentials) and all(
        rule.paths is not None and not rule.restricts and are_download_paths(rule.paths.patterns)
        for rule in policy.get_table(destination).permitting_rules
    )
