"""Secrets from Vault, and the credentials that are derived from them.

A *backend* returns a *secret*: named fields with an expiry time. A *grant* is a credential that is ready to attach to
an action. Each *kind* of credential has a module in `kinds/` that creates a grant from a `GrantRequest`. `GrantCache`
is the entry point: it caches grants, and uses `SecretCache` to cache and refresh secrets.
"""
