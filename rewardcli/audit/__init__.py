"""Traces text and token ids through Python source, without running it.

`service.audit_path` is the way in. `project` reads the files into `source` objects. `engine` runs
their functions on abstract `values`, which carry `facts`, in the order of `schedule`: `statements`
and `expressions` work on a `frame` and the `toplevel` names, `calls` follows a call, and `library`
knows those that leave the tree. `rules` watches the tokenizer calls, which `names` recognises.
`gaps` has the caps on all this work. `review` is the result.
"""
