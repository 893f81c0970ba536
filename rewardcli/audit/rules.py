"""Recognises the calls of a tokenizer, and decides which flows are findings."""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

from rewardcli.audit import gaps, names
from rewardcli.audit.facts import Fact, Hop, Site, ordered
from rewardcli.audit.gaps import Cut
from rewardcli.audit.source import Function, Module
from rewardcli.audit.truncation import is_accounted_for
from rewardcli.audit.usage import Usage
from rewardcli.audit.values import NOTHING, Call, Key, Value, join

Operand = tuple[ast.expr | ast.stmt, Value]  # with its code


class Fault(NamedTuple):
    kind: str
    source: Site
    sink: Site


class Rules:
    def __init__(self) -> None:
        self.inventory: dict[Site, str] = {}
        self.trails: dict[tuple[Site, Site], tuple[Hop, ...]] = {}  # by their last two conversions
        self.gaps: set[tuple[Module, int, Cut]] = set()  # with the line
        self.call_sites: dict[Function, set[Site]] = defaultdict(set)
        self.texts_made = 0
        self._faults: dict[Fault, tuple[Hop, ...]] = {}
        self._withdrawn: set[Fault] = set()  # joins that turned out to follow sampled ids
        self._proven: set[frozenset[str]] = set()  # tokenizers known by their use alone
        self._looked_at: set[Site] = set()  # second encodings whose ids are compared or logged
        self._used: set[Site] = set()  # and those whose ids go anywhere else
        self._checks: dict[tuple[Module, int], set[Site]] = defaultdict(set)  # by each line

    def faults(self) -> Iterator[tuple[Fault, tuple[Hop, ...]]]:
        """Each fault with the way from its source to its sink."""
        usage = Usage(self.call_sites)
        for fault, trail in self._faults.items():
            if (
                fault in self._withdrawn
                or self._is_only_a_check(fault)
                or _is_harmless(fault, usage)
            ):
                continue
            # Alone, a function seems to have two tokenizers; a caller may pass it one twice.
            if fault.kind == "cross-tokenizer" and ("retokenization", *fault[1:]) in self._faults:
                continue
            sites = [hop.site for hop in trail]
            start = max((i for i, site in enumerate(sites[:-1]) if site == fault.source), default=0)
            yield fault, trail[start:]

    def _is_only_a_check(self, fault: Fault) -> bool:
        """Code that tests whether the ids change is a guard against the fault, not a case of it."""
        if fault.kind in ("double-special-tokens", "silent-truncation") or fault.sink in self._used:
            return False
        checks = self._checks[fault.sink.module, fault.sink.node.lineno]
        return fault.sink in self._looked_at or any(c.encloses(fault.sink) for c in checks)

    def convert(self, call: Call) -> Value | None:
        """The result of a call, if it is one that encodes, decodes or renders a chat."""
        method, tokenizer = call.name, call.receiver
        bound = next((t for t in call.callee.targets if isinstance(t.definition, str)), None)
        if bound:
            method, tokenizer = str(bound.definition), bound.receiver
            call = replace(call, kwargs={**dict(bound.kwargs), **call.kwargs})
        elif call.callee.targets:
            return None
        elif method not in names.METHODS or not tokenizer:
            method, tokenizer = "__call__", call.callee
            if not (tokenizer.tokenizer or call.kwargs or tokenizer.refs in self._proven):
                return None
        keywords = names.IDS_KEYWORDS if method in names.DECODERS else names.TEXT_KEYWORDS
        keys: list[Key] = [*range(len(call.args[:2])), *(k for k in keywords if k in call.kwargs)]
        if not keys or not tokenizer:
            return None
        node = call.nodes.get(keys[0])
        given = join(*(call.args[k] if isinstance(k, int) else call.kwargs[k] for k in keys))
        if not self._is_tokenizer(tokenizer, method, call, node, given):
            return None
        if method in names.DECODERS:
            if node and names.is_special_id(node):  # a token's spelling is a constant
                self.inventory[call.site] = "decode"
                return NOTHING
            self.used([given])
            return self._made(
                Fact("decode", call.site, tokenizer.refs), given, "encode", "generate"
            )
        if method == names.TEMPLATE and call.kwargs.get("tokenize", NOTHING).const is False:
            return self.render(call.site, given)
        return self._encode(call, method, tokenizer, given)

    def _is_tokenizer(
        self, owner: Value, method: str, call: Call, node: ast.expr | None, given: Value
    ) -> bool:
        is_codec = node and not given.held and names.is_codec(node)
        if method in ("encode", "decode") and (owner.facts or is_codec):
            return False
        if owner.tokenizer or owner.refs in self._proven:
            return True
        if owner.cls or owner.held:
            return False
        if method == "__call__":
            # A function that takes a tokenizer's keywords might only pass them on.
            proven = "return_tensors" in call.kwargs and given.has_text
            if "add_special_tokens" in call.kwargs or "truncation" in call.kwargs:
                proven |= not any(value.tokenizer for value in call.inputs)
            return proven
        proven = method not in names.SHARED_METHODS or bool(
            names.TOKENIZER_KEYWORDS & {*call.kwargs}
        )
        if method in names.DECODERS:
            proven |= any(not fact.is_text for fact in given.held)
            if node and len(call.args) < 2 and names.is_ids(node):
                proven |= names.is_token_ids(node) or call.site.module.on_topic
        else:
            proven |= "return_tensors" in call.kwargs
        if proven and owner.refs:
            self._proven.add(owner.refs)
        return proven

    def render(self, site: Site, chat: Value) -> Value:
        """Text from a chat template. Decoded text in the messages is still in it."""
        rendered = self._made(Fact("render", site), NOTHING)
        return Value(rendered.facts.union(ordered(chat.held, "decode")))

    def _made(self, fact: Fact, given: Value, *after: str) -> Value:
        """The value that a conversion makes, its trail continuing that of its input."""
        self.inventory[fact.site] = fact.action
        self.texts_made += fact.is_text
        earlier = ordered(given.held, *after)
        for source in earlier:
            self.trails.setdefault((source.site, fact.site), source.then(fact.action, fact.site))
        trail = (earlier[0] if earlier else fact).then(fact.action, fact.site)
        return Value(frozenset([replace(fact, trail=trail)]))

    def _encode(self, call: Call, method: str, tokenizer: Value, text: Value) -> Value:
        site, decoded = call.site, ordered(text.held, "decode")
        for fact in decoded:
            kind = "retokenization" if fact.tokenizer == tokenizer.refs else "cross-tokenizer"
            self._faults.setdefault(Fault(kind, fact.site, site), fact.then("encode", site))
        adds = call.kwargs.get("add_special_tokens", Value(const=True)).const is True
        if adds and method in names.ADDING_ENCODERS:
            for fact in ordered(text.held, "render"):
                fault = Fault("double-special-tokens", fact.site, site)
                self._faults.setdefault(fault, fact.then("encode", site))
        truncation = call.kwargs.get("truncation", Value(const=False)).const
        keeps_rest = call.kwargs.get("return_overflowing_tokens", NOTHING).const is True
        if truncation not in (False, None, "do_not_truncate") and not keeps_rest:
            self._cut(site)
        fact = Fact("encode", site, tokenizer.refs, again=bool(decoded))
        ids = self._made(fact, text, "decode", "render")
        # A separator or a special token is no half of a sample.
        special = 0 in call.nodes and names.is_special_id(call.nodes[0])
        return NOTHING if special or names.is_marker(text.const) else ids

    def edited(self, text: Value, removed: ast.expr) -> Value:
        """Text after something is cut from it. Without its BOS, a chat is safe to encode."""
        if ordered(text.held, "render") and names.mentions_bos(removed):
            return text.rewrite(lambda fact: None if fact.action == "render" else fact)
        return text

    def joined(self, site: Site, parts: Sequence[Operand], along_rows: bool = False) -> list[Value]:
        """Sequences are put end to end. `along_rows`: this may be stacking a batch.

        Returns their values, in which encoded ids now know of any sampled ids beside them.
        """
        values = [value for _, value in parts]
        if not any(fact.action == "encode" for value in values for fact in value.held):
            return values
        sampled = [i for i, part in enumerate(parts) if self._may_be_sampled(site, part, i == 0)]
        encoded = [(i, node, value.held) for i, (node, value) in enumerate(parts) if value.held]
        for (i, left, a), (j, right, b) in combinations(encoded[: gaps.OPERANDS], 2):
            # Sampled ids must stay as they are, so the texts around them cannot be encoded as one.
            is_apart = any(i < between < j for between in sampled)
            if not is_apart and self._split(site, left, a, right, b, along_rows):
                break
        else:
            if any(_wholes(facts) for _, _, facts in encoded[gaps.OPERANDS :]):
                self.gaps.add((site.module, site.node.lineno, Cut.OPERANDS))
        if not sampled:
            return values
        return [beside_sampled(v, sampled[0] < i, i < sampled[-1]) for i, v in enumerate(values)]

    def _split(
        self,
        site: Site,
        left: ast.expr | ast.stmt,
        a: frozenset[Fact],
        right: ast.expr | ast.stmt,
        b: frozenset[Fact],
        along_rows: bool,
    ) -> bool:
        """Record a fault if two operands of a join are halves of one text, encoded apart."""
        continued = _origins(fact for fact in a if fact.sampled_after)
        # Another method may add the sampled ids, and an earlier run would not have known of them.
        self._withdrawn.update(Fault("split-encode", fact.site, site) for fact in continued)
        firsts = _wholes(_origins(a) - _origins(b) - continued)
        seconds = _wholes(_origins(b) - _origins(a) - _origins(f for f in b if f.sampled_before))
        if not (firsts and seconds) or firsts[0].tokenizer != seconds[0].tokenizer:
            return False
        first, second = firsts[0], seconds[0]
        roles = _role(site.module.code(left), first), _role(site.module.code(right), second)
        if roles[0] == roles[1] != "" or (along_rows and roles.count("prompt") != 1):
            return False  # two of a kind make a batch, not a sample
        trail = (Hop("encode", first.site), Hop("encode", second.site), Hop("join", site))
        self._faults.setdefault(Fault("split-encode", first.site, site), trail)
        for fact in (first, second):
            self.trails.setdefault((fact.site, site), fact.then("join", site))
        return True

    def _may_be_sampled(self, site: Site, operand: Operand, is_first: bool) -> bool:
        """Ids of unknown origin may have come from a server, unless they look like a separator."""
        node, value = operand
        if value.held:
            return all(fact.action == "generate" for fact in value.held)
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
            return False  # `[pad] * n`
        code = site.module.code(node)
        if names.names_sampled_ids(code):
            return True
        # The first operand is often a list that began empty, and a literal list a separator.
        if is_first or isinstance(node, ast.List) or names.names_fixed_ids(code):
            return False
        inner = [part for part in ast.walk(node) if isinstance(part, ast.expr)]
        is_encoded = any(Site(site.module, part) in self.inventory for part in inner)
        return not is_encoded and any(isinstance(part, ast.Name) for part in inner)

    def sliced(self, site: Site, node: ast.expr, value: Value, index: ast.Slice) -> Value:
        """What is left of the facts of `value` in `value[index]`."""
        if self._truncates(site, node, value, index):
            self._cut(site)
        elif not index.upper and isinstance(index.lower, ast.Name | ast.Call | ast.Subscript):
            value = value.rewrite(lambda f: f if f.is_text else replace(f, tail=True))
        return self.edited(value, index)

    def _truncates(self, site: Site, node: ast.expr, value: Value, index: ast.Slice) -> bool:
        """`ids[:limit]` and `ids[-limit:]` truncate; a slice with two ends takes a window."""
        lower = None if getattr(index.lower, "value", None) == 0 else index.lower
        bound = index.upper or lower
        if not bound or (lower and index.upper) or value.has_text:
            return False
        if isinstance(bound, ast.UnaryOp) != (bound is lower) and not isinstance(bound, ast.BinOp):
            return False  # `ids[:-n]` and `ids[n:]` drop n ids, whatever the length
        known = bool(value.held)
        if not (known or (names.is_token_ids(node) and site.module.on_topic)):
            return False
        code = site.module.code(bound)
        return (bound is not lower or "-" in code) and names.is_maximum(code, known)

    def _cut(self, site: Site) -> None:
        self._faults[Fault("silent-truncation", site, site)] = (Hop("cut", site),)

    def checked(self, site: Site, values: Iterable[Value] = ()) -> None:
        """The code at `site` asserts, compares or logs these values."""
        for line in site.lines:
            self._checks[site.module, line].add(site)
        self._looked_at.update(fact.site for v in values for fact in v.held if fact.again)

    def used(self, values: Iterable[Value]) -> None:
        self._used.update(fact.site for v in values for fact in v.held if fact.again)


def _is_harmless(fault: Fault, usage: Usage) -> bool:
    """Whether the code around a fault shows that no model is misled by it."""
    with suppress(RecursionError):  # If the code nests too deeply to read, the finding stands.
        if fault.kind == "silent-truncation":
            return usage.is_only_counted(fault.sink) or is_accounted_for(fault.sink, usage)
        if fault.kind in ("retokenization", "cross-tokenizer"):
            return usage.is_only_counted(fault.sink)
    return False


def beside_sampled(ids: Value, before: bool, after: bool) -> Value:
    """Mark encoded ids as having sampled ids before them, after them, or both."""

    def marked(fact: Fact) -> Fact:
        if fact.action != "encode":
            return fact
        return replace(
            fact,
            sampled_before=fact.sampled_before or before,
            sampled_after=fact.sampled_after or after,
        )

    return ids.rewrite(marked)


def _origins(facts: Iterable[Fact]) -> set[Fact]:
    """The facts without their marks, so that marked ids still count as the same ids."""
    return {
        replace(f, sampled_before=False, sampled_after=False)
        if f.sampled_before or f.sampled_after
        else f
        for f in facts
    }


def _wholes(facts: Iterable[Fact]) -> list[Fact]:
    return [fact for fact in ordered(facts, "encode") if not fact.tail]


def _role(operand: str, ids: Fact) -> str:
    """Which part of a sample some ids are, by their own name or by that of their text."""
    module, call = ids.caller or ids.site
    given = (call.args or call.keywords) if isinstance(call, ast.Call) else []
    return names.role(operand) or (names.role(module.code(given[0])) if given else "")
