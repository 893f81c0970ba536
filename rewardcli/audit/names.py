"""What names reveal. Most tokenizers arrive as untyped arguments, so every guess lives here."""

import ast
import re
from encodings.aliases import aliases
from functools import lru_cache


def word_set(listed: str) -> frozenset[str]:
    return frozenset(listed.split())


DECODERS = word_set(
    """decode batch_decode decode_batch decode_ids Decode DecodeIds detokenize
    convert_tokens_to_string"""
)
# Encoders that add special tokens unless told not to, and those that never do.
ADDING_ENCODERS = word_set("__call__ encode encode_plus batch_encode_plus encode_batch")
PLAIN_ENCODERS = word_set(
    "tokenize batch_encode encode_ordinary encode_ordinary_batch encode_as_ids Encode EncodeAsIds"
)
TEMPLATE = "apply_chat_template"
METHODS = DECODERS | ADDING_ENCODERS | PLAIN_ENCODERS | {TEMPLATE}
# Other things than tokenizers have these too, so they prove nothing.
SHARED_METHODS = word_set(
    "encode decode Encode Decode encode_batch decode_batch batch_encode tokenize detokenize"
)
TOKENIZER_KEYWORDS = word_set(
    """add_special_tokens skip_special_tokens clean_up_tokenization_spaces allowed_special
    disallowed_special"""
)
TEXT_KEYWORDS = ("text", "texts", "text_pair", "text_target", "conversation", "messages", "input")
IDS_KEYWORDS = ("token_ids", "sequences", "ids", "tokens")

# So many classes have these that one definition in the tree says nothing about the receiver.
COMMON_METHODS = {"generate", "forward", "write", "send", "post", "put", "log", "load", "save"}

_RELEVANT = ("tokeni", "processor", "processing_class", "chat_template", "reward", "truncation=")
# One pattern each, since only a pattern that starts with a fixed word is searched quickly.
_RELEVANT_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        r"code(?<=[ed][ne]code)(?!r)",
        r"tok(?!en)",
        r"""ids["'\]]*\[[^]]*:""",
        r"""tokens["'\]]*\[[^]]*:""",
    )
]
_ON_TOPIC = ("torch", "transformers", "tiktoken", "sentencepiece", "reward", "input_ids", "prompt")
_CODECS = {*aliases, *aliases.values(), "utf_8_sig", "unicode_escape", "idna", "punycode"}

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_TOKENIZER = re.compile(
    r"(^| )(tokeni[sz]ers?|tok|toker|tokz|processing class(es)?)"
    r"( ([a-z]|rm|ref|reward|policy|fast|slow|src|tgt|obj|list|student|teacher|left|right))?$"
)
_MAYBE_TOKENIZER = re.compile(
    r"^((reward|rm|policy|ref|hf|text|gpt) )?(processors?|enc|encoding|sp|spm|sp model|bpe)$"
)
_VERB = re.compile(r"(get|load|build|make|create|init|setup|configure|prepare|resolve|new) ")
_OTHER_VERB = re.compile(r"(is|has|use|set|save|check|validate|test|train|patch|update) ")
_TOKENIZER_CLASS = re.compile(
    r"Tokeni[sz]er(Fast|Base)?\b|(Auto|SentencePiece)Processor|ProcessorMixin"
)
_LOADER = re.compile(
    r"(Processor|(?i:tokeni[sz]er)\w*)\.from_\w+$|tiktoken\.(get_encoding|encoding_for_model|Encoding)$"
)
_IDS = re.compile(r"(^| )(ids|tokens|toks)( list| tensor)?$")
_TOKEN_IDS = re.compile(
    r"^(ids|tokens|toks)$|(^| )(input|token|prompt|completion|response|chosen|rejected|output"
    r"|answer|query|generated|gen|seq|sequence|full|target|source|label) (ids|tokens)$"
)
_IDS_FIELD = re.compile(r"(^|_)(ids|tokens|sequences|data)$")
_SPECIAL_ID = re.compile(r"(^| )(bos|eos|pad|unk|sep|eot|image|video|start|end)( token)?( id)?$")
_MAXIMUM = re.compile(r"\b(max|maxlen|maximum|limit|cutoff|budget|truncat\w+)\b")
_LENGTH = re.compile(r"\b(len|maxlen|length|tokens|seq|ctx|context|position|positions)\b")
_WINDOW = re.compile(r"\b(block size|n ctx|n positions|context (size|window))\b")
_REWARD_DEFINITION = re.compile(r"\brewards?\b|^compute score$")
_NO_ENTRY_POINT = re.compile(r"^test |\b(error|config|arguments|args|data|dataset|metrics?|log)\b")
_REWARD_CALL = re.compile(r"\breward (model|func|function|fn|pipe|pipeline)$|^rm$|^get rewards?$")
_REWARD_LOAD = re.compile(r"(SequenceClassification|Reward\w*)\.from_pretrained$")
_ROLES = {
    "completion": re.compile(r"\b(completion|response|answer|chosen|rejected|reply|output)s?\b"),
    "prompt": re.compile(r"\b(prompt|query|queries|question|instruction|context|prefix)s?\b"),
    "split": re.compile(r"\b(train|val|valid|validation|test)\b"),
}
_TIDY = re.compile(r"\b(clean|strip|normalize|sanitize|postprocess|preprocess|format)\b")
_MEASURE = re.compile(r"\b(reward|score|len|length|count|is|has|check)\b")
_LOG = re.compile(
    r"^(p?print|log|debug|info|warn|warning|error|exception|critical)(_(?!softmax|prob)\w+)?$"
)
_TRUNCATION = re.compile(
    r"\b(trunc\w*|overflow\w*|clipped|cut|dropped|too long|over ?long|(finish|stop) reason)\b"
)
_SAMPLED = re.compile(
    r"\b(sampled?|generated|generation|gen|action|rollout|response|completion|output|next|new)s?"
    r"( \w+)?? (ids?|tokens?|toks)\b|^(sampled|generated|action)$"
)
_FIXED_IDS = re.compile(
    r"\b(bos|eos|eot|pad|padding|sep|separator|cls|delimiter|newline|nl|start|end|prefix|suffix"
    r"|template|special|tokens to ids|tokeni[sz]e|encode|zeros|ones|full|ignore)\b"
)
_TEST_FOLDER = re.compile(r"(\w+[_-]|unit)?tests|test|unit_?test", re.IGNORECASE)
_CHECK = re.compile(r"^(assert|print|pprint|log)|equal|^(allclose|debug|info|warn|warning|error)$")


def is_relevant(source: str) -> bool:
    """Whether code could convert or cut anything. The rest is read only when a flow enters it."""
    lower = source.lower()
    return any(word in lower for word in _RELEVANT) or any(
        p.search(lower) for p in _RELEVANT_PATTERNS
    )


def is_on_topic(source: str) -> bool:
    """Whether a module is about language models, so that `enc` or `tokens` mean what they seem."""
    return any(word in source for word in _ON_TOPIC)


@lru_cache(maxsize=1 << 16)
def words(name: str) -> str:
    """`maxPromptLength` and `self.max_prompt_length` as lower-case words."""
    return " ".join(_WORD.findall(name)).lower()


def last_name(node: ast.AST) -> str:
    """The word that an expression ends in: `x` for `a.b.x`, `a["x"]`, `a.x[0]` and `a.x()`."""
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return name
        case ast.Subscript(slice=ast.Constant(value=str(key))):
            return key
        case ast.Subscript(value=inner) | ast.Call(func=inner) | ast.List(elts=[inner]):
            return last_name(inner)
    return ""


def dotted(node: ast.AST) -> str:
    if isinstance(node, ast.Attribute):
        return f"{dotted(node.value)}.{node.attr}"
    if isinstance(node, ast.Constant):  # a quoted annotation
        return str(node.value)
    return node.id if isinstance(node, ast.Name) else ""


@lru_cache(maxsize=1 << 16)
def is_tokenizer(name: str, on_topic: bool) -> bool:
    spelled = words(name)
    if _VERB.match(spelled) or _OTHER_VERB.match(spelled) or is_tokenizer_class(name):
        return False
    return bool(_TOKENIZER.search(spelled) or (on_topic and _MAYBE_TOKENIZER.match(spelled)))


def is_own_tokenizer(attribute: str) -> bool:
    """Whether this part of a processor or wrapper does its work: not `alignment_tokenizer`."""
    return is_tokenizer(attribute, True) and " " not in words(attribute)


def is_tokenizer_class(name: str) -> bool:
    return bool(_TOKENIZER_CLASS.search(name))


def is_tokenizer_type(code: str) -> bool:
    return is_tokenizer_class(code) and not re.search(r"\b(Callable|type|Type|tuple|Tuple)\[", code)


@lru_cache(maxsize=1 << 16)
def loads_tokenizer(callee: str) -> bool:
    name = re.split("[.:]", callee)[-1]
    if _LOADER.search(callee) or is_tokenizer_class(name):
        return True
    return bool(_VERB.match(words(name)) and _TOKENIZER.search(words(name)))


def is_template_helper(function: str) -> bool:
    return function.endswith(TEMPLATE)


def is_codec(node: ast.expr) -> bool:
    """Whether this is the argument of `str.encode` or `bytes.decode`."""
    if isinstance(node, ast.Constant):
        return str(node.value).lower().replace("-", "_") in _CODECS
    return isinstance(node, ast.Name | ast.Attribute) and words(last_name(node)).endswith(
        ("encoding", "charset", "codec")
    )


def is_ids(node: ast.expr) -> bool:
    return bool(_IDS.search(words(last_name(node))))


def is_token_ids(node: ast.expr) -> bool:
    """Stricter than `is_ids`: not `user_ids`."""
    return bool(_TOKEN_IDS.search(words(last_name(node))))


def holds_ids(field: str) -> bool:
    """Whether this part of an encoding is its ids, and not its mask or shape."""
    return bool(_IDS_FIELD.search(field)) and "type" not in field


def is_special_id(node: ast.expr) -> bool:
    spelled = words(last_name(node))
    return spelled.endswith((" id", " token")) and bool(_SPECIAL_ID.search(spelled))


def is_marker(constant: object) -> bool:
    """Whether a constant is a string of nothing but punctuation and tags such as `<|end|>`."""
    return isinstance(constant, str) and not re.search(r"\w", re.sub(r"<[^<>\s]*>", "", constant))


def mentions_bos(node: ast.AST) -> bool:
    return any("bos" in words(last_name(part)).split() for part in ast.walk(node))


def tests_for_bos(test: ast.expr) -> bool:
    parts = test.values if isinstance(test, ast.BoolOp) else [test]
    return last_name(parts[-1]) == "startswith" and mentions_bos(parts[-1])


def is_maximum(bound: str, of_ids: bool) -> bool:
    """Whether a slice's bound is a maximum length. `of_ids`: what is sliced is surely ids."""
    spelled = words(bound)
    if re.fullmatch(r"-?\d(_?\d)*", bound):
        return abs(int(bound)) >= 64  # smaller ones peek at a few tokens
    if _WINDOW.search(spelled):
        return True
    return bool(_MAXIMUM.search(spelled) and (of_ids or _LENGTH.search(spelled)))


def role(code: str) -> str:
    """Which part of a sample some code names, if any."""
    return next((role for role, pattern in _ROLES.items() if pattern.search(words(code))), "")


def defines_reward(name: str) -> bool:
    spelled = words(name)
    return bool(_REWARD_DEFINITION.search(spelled) and not _NO_ENTRY_POINT.search(spelled))


@lru_cache(maxsize=1 << 16)
def calls_reward(callee: str) -> bool:
    return bool(_REWARD_LOAD.search(callee) or _REWARD_CALL.search(words(callee.split(".")[-1])))


def tidies_text(function: str) -> bool:
    """Whether a function from outside the tree returns its argument, touched up."""
    return bool(_TIDY.search(words(function)) and not _MEASURE.search(words(function)))


def only_looks(function: str) -> bool:
    """Whether a function just compares or logs its arguments."""
    return bool(_CHECK.search(function))


def logs(function: str) -> bool:
    return bool(_LOG.search(function))


def mentions_truncation(code: str) -> bool:
    return bool(_TRUNCATION.search(words(code)))


def names_sampled_ids(code: str) -> bool:
    return bool(_SAMPLED.search(words(code)))


def names_fixed_ids(code: str) -> bool:
    """Whether some code is about a separator, padding or the like."""
    return bool(_FIXED_IDS.search(words(code)))


def is_test_folder(name: str) -> bool:
    return bool(_TEST_FOLDER.fullmatch(name))
