"""The record format, version 1. docs/record-format.md is its specification.

A *record* is one event, *sealed* (encrypted) to the *readers*, the holders of auditor keys. Its binary encoding is a
*frame*. Frames are hashed into a *chain*, and the sidecar signs *checkpoints* of it. Review signs each chain's
*opening*, links the openings into the *ledger*, and signs a *receipt* for what it has stored. An *export* is all of
these as JSON Lines. An *entry* is a decrypted record. A *block* is a range of records that can be decrypted
independently.
"""
