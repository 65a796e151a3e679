"""Loads policies: parses YAML, validates it, expands presets, applies ceilings and compiles the result.

It also generates what is derived from a policy or its model: lint warnings, the CRDs and a Vault policy.
"""
