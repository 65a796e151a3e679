"""The gate: the code path of every action, on every protocol.

A front end calls `Gate.admit` with an action and an `ActionClient`. The gate decides the action, holds it for approval
if required, fetches its credential and commits it. To commit is to write the intent record, which also charges the
budgets and consumes the approval. The action is then open, until its `ActionContext` writes the outcome record.
"""
