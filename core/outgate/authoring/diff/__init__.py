"""`outgate diff`: a comparison of what two policies permit.

A rule is split into *regions*, each one host, method and path pattern, and has *terms*: everything else that it says
about an action, such as its effect, credential and labels. `proof` tries to show that each region of one policy is
within the other, on terms that are no wider. Where it cannot, `examples` looks for an action that `decide` treats
differently. A region with neither a proof nor an example is reported as unknown, and so is a changed field that no
table here lists. A field that is added to the model is therefore never taken to be safe.

Reference: Commands / What `diff` reports

A policy is widened if an action is newly permitted or has weaker terms: less approval, a lower class, another
credential, fewer labels or flows, or a higher limit. `diff` cannot tell when it has neither a proof nor an example: for
an edited `when` or `schema`, a rule that only several old ones cover together, a changed field that it has no rule for,
or a name that replaces a wildcard, since a name may have a private address. Invalid input exits with 2.

Renaming, splitting or merging rules is no change, although it can alter which requests are `ambiguous` and which rules
a task names. A ceiling with a selector is tried both ways, unless the Namespace is in the files.
"""
