"""Traces text and token ids through Python source, without running it.

`service.audit_path` is the way in. `project` reads the files; `engine` runs their functions on
abstract `values`, helped by `statements`, `expressions`, `frame` and `library`; `rules` watches
the tokenizer calls, which `names` recognises; `review` is the result.
"""
