"""PostgreSQL. An action is one SQL statement, or the connection that statements run in.

`parser` produces a syntax tree, `queries` and `statements` reduce it to a `Statement`, and `rule` matches that. An
*access* is a kind of statement applied to one table, such as `delete` on `public.orders`.
"""
