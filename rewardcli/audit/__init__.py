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

A tokenizer is known by its name, its annotation, how it was loaded or how it is used. Two are the
same if they are one object, were loaded from one name, or are a processor and its `.tokenizer`.

The review does not point out these blind spots:

- After `b = a`, text appended to `b` is not seen in `a`. A list still holds its text after
  `clear()`. Code directly in a class body is not traced.
- A method of an object of unknown class is followed only if at most two classes define it. A long
  or much-used function that is given neither text nor ids is traced for all its callers at once,
  so the class of an object that passes through it can become unknown.
- Of ids that may come from more than six lines, six are remembered.
- A truncation is still reported if another function logs or counts it, and `del ids[n:]` is not
  seen as one.
- Sampled ids between two encoded texts excuse a join, but are missed if they share one operand with
  encoded ids, as in a comprehension over turns.
"""
