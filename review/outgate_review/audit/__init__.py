"""Review's part of the audit trail: opening, countersigning, reading, indexing, exporting and pruning chains.

The database is untrusted: review signs stored data only after verifying its own earlier signature on it. A *batch* is
one signed message of records, a *range* is a stored row of consecutive records, and a *block* is a fixed number of
records that can be unsealed independently. Records are read and indexed in *pages*: a block, or a part of a large one.
"""
