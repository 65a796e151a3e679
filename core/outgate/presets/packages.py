"""Downloads from package repositories. None has a default host, and none permits an upload.

Reference: Presets / Package presets

Each permits GET and HEAD of an index and its files, and no upload. Set `basePath` for a mirror below a path, or to
confine a forge's registry to one project. `npm audit` is a POST, and is refused. `cargo` covers the sparse index. `go`
covers the module proxy and the checksum database, and `modules` lists the permitted prefixes of module paths. For a
cleartext `apt` mirror, write `http://HOST`.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Annotated, ClassVar

from outgate.model.base import constrain_format
from outgate.presets.base import BasePathPreset, RawMapping

ModulePrefix = Annotated[
    str,
    constrain_format(
        r"^[a-z0-9][a-z0-9.-]*(/[A-Za-z0-9_~-][A-Za-z0-9._~-]*)*$",
        256,
        "the start of a module's path, as in example.com/acme",
    ),
]


class _Downloads(BasePathPreset, frozen=True, kw_only=True):
    hint = "The preset permits only downloads. In its with, basePath sets the path of a mirror."
    paths: ClassVar[str]

    def generate_rules(self) -> Iterator[RawMapping]:
        yield {"name": "download", "paths": self.prefix_paths(self.paths)}


class Python(_Downloads, frozen=True, kw_only=True):
    paths = "/**/simple/** /**/+simple/** /**/pypi/**/json /**/*.whl /**/*.tar.gz /**/*.zip /**/*.metadata"


class PythonV2(Python, frozen=True, kw_only=True):
    additions = "indexes below /whl, and more archive formats"
    # PyTorch's indexes are below /whl.
    paths = f"{Python.paths} /**/whl/** /**/*.tar.bz2 /**/*.tar.xz /**/*.tgz"


class Npm(_Downloads, frozen=True, kw_only=True):
    paths = "/* /@*/* /*/latest /**/-/**/*.tgz"


class NpmV2(Npm, frozen=True, kw_only=True):
    additions = "/NAME/VERSION, dist-tags, signing keys and GitHub Packages' downloads"
    # A version starts with a digit, unlike the account endpoints such as /-/whoami. GitHub Packages uses /download.
    paths = " ".join(
        [
            Npm.paths,
            *(f"/*/{digit}* /@*/*/{digit}*" for digit in range(10)),
            "/@*/*/latest /-/package/**/dist-tags /-/npm/v1/keys /download/@*/** /**/*.tgz",
        ]
    )


class Cargo(_Downloads, frozen=True, kw_only=True):
    paths = "/config.json /1/* /2/* /*/*/* /**/download /**/*.crate"


class Apt(_Downloads, frozen=True, kw_only=True):
    paths = "/**/dists/** /**/pool/** /**/InRelease /**/Release /**/Release.gpg /**/Packages /**/Packages.* /**/*.deb"


class Go(BasePathPreset, frozen=True, kw_only=True):
    hint = "In the preset's with, modules lists the modules, and basePath sets the path of a mirror."

    modules: tuple[ModulePrefix, ...] = ()

    def generate_rules(self) -> Iterator[RawMapping]:
        escaped = [
            "/" + re.sub("[A-Z]", lambda letter: f"!{letter[0].lower()}", module_prefix)
            for module_prefix in self.modules
        ]
        databases = ("", "/sumdb/*")
        lookups = " ".join(f"/lookup{module}/** /lookup{module}@*" for module in escaped) or "/lookup/**"
        yield {
            "name": "download",
            "paths": [
                *self.prefix_paths("/**/@v/* /**/@latest", escaped or [""]),
                *self.prefix_paths(f"/supported /latest /tile/** {lookups}", databases),
            ],
        }


class GoV2(Go, frozen=True, kw_only=True):
    additions = "the storage bucket that proxy.golang.org redirects to"

    def generate_redirect_rules(self, hosts: Sequence[str]) -> Iterator[RawMapping]:
        # The public proxy redirects a large module to a signed URL in this bucket.
        if "proxy.golang.org" in hosts:
            yield {"name": "storage", "hosts": ["storage.googleapis.com"], "paths": ["/proxy-golang-org-prod/**/*.zip"]}


def are_download_paths(patterns: Sequence[str]) -> bool:
    """Whether a rule's path `patterns` are those of a package preset, under any base path."""
    suffix_lists = [preset.paths.split() for preset in (Python, PythonV2, Npm, NpmV2, Cargo, Apt)]
    return any(pattern.endswith("/**/@v/*") for pattern in patterns[:1]) or any(
        len(patterns) == len(suffixes) and all(map(str.endswith, patterns, suffixes, strict=True))
        for suffixes in suffix_lists
    )
