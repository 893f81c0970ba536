"""The smallest change that removes a fault, in the names of the code that has it."""

import ast

from rewardcli.audit import names
from rewardcli.audit.facts import Hop, Site
from rewardcli.audit.review import KINDS
from rewardcli.audit.rules import Fault


def suggest(fault: Fault, trail: tuple[Hop, ...]) -> str:
    source, sink = fault.source, fault.sink
    line = f"line {sink.node.lineno}" if sink.module is source.module else _at(sink)
    ids = _argument(source, "the ids")
    match fault.kind:
        case "retokenization":
            change = (
                f"Keep {ids} and use it at {line} in place of the second encoding. Trim or"
                " extend the ids themselves, encoding only text that is new, and decode only to"
                " display."
            )
        case "cross-tokenizer":
            change = (
                f"Compare the vocabularies and chat templates of {_tokenizer(source)} and"
                f" {_tokenizer(sink)} once at start-up. Where they match, use {ids} at {line} and"
                " skip the text."
            )
        case "split-encode":
            first, second = _argument(source, "the prompt"), _argument(trail[-2].site, "the rest")
            texts = "the two texts" if first == second else f"{first} and {second}"
            change = (
                f"Join {texts} as text and encode that in one call;"
                " `return_offsets_mapping=True` shows where the second part starts."
            )
        case "double-special-tokens":
            change = (
                f"Pass `add_special_tokens=False` at {line}, or let"
                " `apply_chat_template(..., tokenize=True)` do the encoding everywhere."
            )
        case _:
            change = (
                "Compare the length with the limit first, and count and log the rows over it, or"
                " drop them. If that happens elsewhere, mark this line"
                " `# rewardcli: ignore[silent-truncation]`."
            )
    return f"{change} Principle: {KINDS[fault.kind].principle}."


def _at(site: Site) -> str:
    return f"`{site.module.file.replace('`', '?')}:{site.node.lineno}`"


def _argument(site: Site, otherwise: str) -> str:
    call = site.node
    if not isinstance(call, ast.Call) or names.last_name(call) in ("map", "apply"):
        return otherwise  # the first argument would be the function
    given = [*call.args, *(keyword.value for keyword in call.keywords)]
    return _quoted(site, given[0], otherwise) if given else otherwise


def _tokenizer(site: Site) -> str:
    callee = getattr(site.node, "func", site.node)
    if isinstance(callee, ast.Attribute) and callee.attr in names.METHODS:
        callee = callee.value
    return _quoted(site, callee, f"the tokenizer at {_at(site)}")


def _quoted(site: Site, node: ast.expr | ast.stmt, otherwise: str) -> str:
    """The node's code, if it is short and fits in a Markdown span."""
    code = site.module.code(node)
    return f"`{code}`" if len(code) <= 60 and "`" not in code and "\n" not in code else otherwise
