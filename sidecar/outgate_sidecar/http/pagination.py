"""Makes GitHub's pagination links match the rule that permitted the first page.

GitHub links to the next page by the repository's number, as in /repositories/42/issues?page=2. A rule names the
repository, and cannot know that number. The same page is also served under the name.
"""

import re

from outgate_sidecar.http.streams import HeaderBlock

_NAMED_ROOT = re.compile(r"(?:/api/v3)?(/repos/[\w.-]+/[\w.-]+/)", re.ASCII)
_LINK_FIELD = re.compile(rb"\r\nlink:[^\r]*+", re.IGNORECASE)
_NUMBERED_ROOT = re.compile(rb"(<https?://[^/>]++(?:/api/v3)?)/repositories/\d++/")


def rewrite_pagination_links(target: str, headers: HeaderBlock) -> HeaderBlock:
    """Return the `headers` of the response to a request for `target`, with links that name the repository."""
    if b"/repositories/" not in headers or not (named_root := _NAMED_ROOT.match(target)):
        return headers
    replacement = rb"\1" + named_root[1].encode()
    return _LINK_FIELD.sub(lambda field: _NUMBERED_ROOT.sub(replacement, field[0]), headers)
