"""Traces text and token ids through Python source, without running it.

`rewardcli.services.audit` drives this package and builds the `review`, which is the result.

- `project` reads the files into `source` objects.
- `engine` runs their functions in the order of `schedule`. It runs them on abstract `values`, which
  carry `facts` about where some text or ids came from.
- `statements` and `expressions` evaluate the code on the variables of a `frame`. `calls` follows a
  call inside the audited tree, and `library` knows what calls to other libraries return.
- `rules` watches the tokenizer calls, which `names` recognises, and decides what is a finding.
- `usage` and `truncation` read the code around a finding, and withdraw it if it is harmless.
- `gaps` holds the limits on all this work.
"""
