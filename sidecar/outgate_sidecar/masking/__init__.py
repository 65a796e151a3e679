"""Masking: the replacement of secrets with asterisks in everything that the agent, a card or a record receives.

`registry` stores the secrets and masks messages and streams. `secret_index` finds a secret in any of its encodings,
using the decoders in `unescaping`, after `literal_search` has found where to look. `scope` limits a guessable secret to
its own hosts. `fields` masks the text fields of structs.
"""
