"""Persistence in SQLite or PostgreSQL. No module outside this package contains SQL.

`tables` defines the schema, `database` provides transactions, and the other modules hold queries, which take a
`Transaction`. A *topic* identifies changed data: after a commit, subscribers on every replica are notified of it. The
column `family` and the table `families` refer to jobs.
"""
