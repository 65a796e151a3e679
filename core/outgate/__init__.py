"""Outgate's policy engine, which does no I/O.

An *action* is one request, command or connection of an agent. `decide` maps a *policy*, the *session's* state and an
action to a *decision*. Only an *event* changes that state, and each is stored as a *record*. An action that needs
approval is *held*, and the approver sees its *card*.

The packages are layers, listed in the import contract in pyproject.toml.
"""

__version__ = "0.1.0"
