"""Traces text and token ids through Python source, without running it.

`service.audit_path` is the way in. `project` reads the files into `source` objects. `engine` runs
their functions on abstract `values`, in the order of `schedule`: `statements` and `expressions`
work on a `frame`, `calls` follows a call, and `library` knows those that leave the tree. `rules`
watches the tokenizer calls, which `names` recognises. `review` is the result.
"""
