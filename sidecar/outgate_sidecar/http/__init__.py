"""The HTTP relay. docs/architecture.md follows one request through it.

A *leg* is the agent's side or the upstream's side. A *stream* is one request and its response on one leg, in either
version of HTTP (`streams`). An *exchange* takes the agent's stream through the gate and joins it to an upstream's
stream (`exchange`). Every state machine is declared in `phases`.
"""
