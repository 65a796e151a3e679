"""A compiled `git` block.

Reference: SSH and git / Repositories and refs

A leading `/` or `~/` and a trailing `/`, `.git` or `/.git` are ignored. On a plain SSH server, list the path as clients
write it. A name with dot segments or doubled slashes, or that differs from a permitted one only by case, is refused
with `ambiguous`. A server's aliases, such as a repository's former name, are unknown to Outgate.

On a deny rule each field denies on its own, `repos` alone denies everything, and `push` covers deletions. It ignores
case and matches the end of a longer path, so `acme/secret` also covers `/home/git/acme/secret`.

Protocol versions 0 and 2 and shallow clones work. Signed pushes and the dumb HTTP protocol are refused. Under `effect:
approve`, listing refs is not held, a clone takes one approval, and a fetch over HTTP takes one for each round of
negotiation. A credential with `approval: everyUse` holds every request.
"""

import re
from collections.abc import Sequence

from outgate.action import ActionPart
from outgate.git.parts import GitOperation, GitPart, normalize_repo_name
from outgate.git.push import RefUpdate
from outgate.model.rule import GitSpec
from outgate.policy.findings import FindingCollector
from outgate.policy.globs import DECODED_SLASH, translate_glob, validate_glob
from outgate.reasons import ActionRefusedError, Reason

_TAG_PREFIX = "refs/tags/"


def _parse_repo_pattern(text: str) -> str:
    try:
        name = normalize_repo_name(text.replace("*", "x"))
    except ActionRefusedError:
        raise ValueError(f'"{text}" is not a repository; write its path alone, as in acme/widget') from None
    start = len(text) - len(text.removeprefix("/").removeprefix("~/"))
    return validate_glob(text[start : start + len(name)])


def _parse_ref_pattern(text: str) -> str:
    if not text.startswith("refs/"):
        raise ValueError(f'"{text}" is not a full ref name; write "refs/heads/{text}"')
    if re.search(r"[\s~^:?\[\\{}]|//|/\Z", text):
        raise ValueError(f'"{text}" is not a ref glob; use * within a segment and ** across segments')
    return validate_glob(text)


def _parse_path_pattern(text: str) -> str:
    if not all(text.split("/")):
        raise ValueError(f'"{text}" is not a path in a repository; write one such as src/** or README.md')
    return validate_glob(text)


def compile_globs(globs: Sequence[str], *, ignore_case: bool = False) -> re.Pattern[str]:
    alternatives = "|".join(translate_glob(f"/{glob}") for glob in globs)
    return re.compile(alternatives or "(?!)", re.IGNORECASE if ignore_case else 0)


def _strip_git_suffix(repo: str) -> str:
    """Remove every `.git` suffix. Servers try a name with and without it, some repeatedly."""
    return re.sub(r"(?:/?\.git)+\Z", "", repo, flags=re.IGNORECASE)


class GitAccess:
    def __init__(self, spec: GitSpec, denies: bool, report: FindingCollector) -> None:
        self.spec = spec
        self._denies = denies
        repos = report.for_field("repos").parse_items(spec.repos, _parse_repo_pattern)
        refs = report.for_field("push").parse_items(spec.push, _parse_ref_pattern)
        tags = [ref for ref in refs if ref.startswith(_TAG_PREFIX)]
        self._repos = compile_globs(repos)
        # On a plain SSH server a repository is also reached through the absolute path of its home directory.
        self._repo_variants = compile_globs([f"**/{repo}" for repo in repos] if denies else repos, ignore_case=True)
        self._refs = compile_globs(refs, ignore_case=denies)
        self._tags = compile_globs(tags or [f"{_TAG_PREFIX}**"])
        self._has_push = bool(spec.push or spec.tags)
        self._validate_spec(tags, report)

    def _validate_spec(self, tags: list[str], report: FindingCollector) -> None:
        spec = self.spec
        if not spec.repos:
            report.for_field("repos").add_error("the list is empty; add a repository, such as acme/widget")
        report.for_field("paths").parse_items(spec.paths, _parse_path_pattern)
        for name in ("paths", "force"):
            if getattr(spec, name) and (self._denies or not self._has_push):
                report.for_field(name).add_error(f"the rule permits no push, so {name} has no effect; remove it")
        if self._denies:
            return
        if not spec.fetch and not self._has_push:
            report.add_error("this permits nothing; set fetch: true, or list refs under push")
        if tags and not spec.tags:
            report.for_field("tags").add_error(f'push lists "{tags[0]}", but tags are off; set tags: true')
        for field, value in (("delete", spec.delete), ("pushOptions", spec.push_options)):
            if value and not self._has_push:
                report.for_field(field).add_error("no ref may be pushed; list refs under push")

    @property
    def permits(self) -> str | None:
        return "a push" if self._has_push else None

    def check_repo_variants(self, parts: Sequence[GitPart]) -> Sequence[GitPart]:
        """Return `parts`, or refuse a name that only some servers resolve to a listed repository.

        Otherwise a later, more permissive rule could match it.
        """
        for repo in () if self._denies else {part.repo for part in parts}:
            if not self._repos.fullmatch(f"/{repo}") and self._repo_variants.fullmatch(f"/{_strip_git_suffix(repo)}"):
                repo_names = ", ".join(self.spec.repos[:8])
                detail = f"Only some servers resolve {repo} to one of {repo_names}. Use the exact name in the policy."
                raise ActionRefusedError(Reason.AMBIGUOUS, detail)
        return parts

    def matches(self, part: ActionPart | None) -> bool:
        if not isinstance(part, GitPart):
            return False
        if self._denies:
            return bool(self._repo_variants.fullmatch(f"/{_strip_git_suffix(part.repo)}")) and self._denies_part(part)
        return bool(self._repos.fullmatch(f"/{part.repo}")) and self._permits_part(part)

    def _permits_part(self, part: GitPart) -> bool:
        if part.update:
            return self._permits_update(part.update)
        if part.operation is GitOperation.OPTION:
            return self._matches_option(part.option)
        if part.operation in (GitOperation.LIST, GitOperation.FETCH):
            return self.spec.fetch
        return part.operation is not GitOperation.DUMB and self._has_push

    def _permits_update(self, update: RefUpdate) -> bool:
        is_tag = update.ref.lower().startswith(_TAG_PREFIX)
        is_destructive = update.deletes or (is_tag and not update.creates)
        if (is_destructive and not self.spec.delete) or (is_tag and not self.spec.tags) or DECODED_SLASH in update.ref:
            return False
        return bool((self._tags if is_tag else self._refs).fullmatch(f"/{update.ref}"))

    def _denies_part(self, part: GitPart) -> bool:
        """Whether a deny rule matches `part`. Each field denies independently; `repos` alone denies everything."""
        spec = self.spec
        if not (spec.fetch or spec.delete or spec.push_options or self._has_push):
            return True
        if update := part.update:
            return (
                bool(self._refs.fullmatch(f"/{update.ref}"))
                or (spec.delete and update.deletes)
                or (spec.tags and update.ref.lower().startswith(_TAG_PREFIX))
            )
        if part.operation is GitOperation.OPTION:
            return self._matches_option(part.option)
        return spec.fetch and part.operation in (GitOperation.LIST, GitOperation.FETCH, GitOperation.DUMB)

    def _matches_option(self, option: str) -> bool:
        return any(
            option.startswith(pattern[:-1]) if pattern.endswith("*") else option == pattern
            for pattern in self.spec.push_options
        )
