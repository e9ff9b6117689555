"""Masks passwords, keys and tokens in a recipe before it is stored, compared or sent, and in all printed output."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

MASK = "***"

# These match the end of a name, in snake case: `github_token`, `X-Api-Key` and `clientSecret` are all secrets.
_PASSWORD = re.compile(r"(.*_)?(\w*password|passwd|passphrase|pwd)|(db|user|smtp|proxy|redis)_pass")
_SECRET = re.compile(
    r"(.*_)?(secrets?|credentials?|creds|auth|authorization|bearer|cookies?|(api|auth|access|hf|hub)token"
    r"|(api|access|secret|private|account|auth|license|subscription|encryption|signing|ssh|aws|azure|hf|hub|wandb"
    r"|openai|anthropic)_?key(s|_id)?|(key|secrets?|credentials?|password)_(file|path))"
)
_KEY = re.compile(r"(.*_)?(key|sas)")  # `key` may also name a column, so it is a secret only if its value looks random
_TOKEN = re.compile(r"(.*_)?token")
# Names such as `pad_token` are a tokenizer's special tokens. They affect the result, so they are not masked.
_TEXT_TOKEN = re.compile(
    r"(.*_)?(pad|padding|eos|bos|unk|unknown|sep|separator|cls|mask|blank|start|end|stop|eot|eod|special|image|audio"
    r"|video|think|prefix|suffix|middle|delimiter)_token"
)
_BRACKETED = re.compile(r"\s*[<\[].*[>\]]\s*|\W*")
# The query parameters of a signed URL, which change whenever it is signed again.
_SIGNATURE = re.compile(r"key|sig|signature|expires|policy|key_pair_id|se|st|x_(amz|goog)_\w+")

_IN_TEXT = re.compile(
    r"(?<=://)[^/\s]+(?=@)"  # the user and password of a URL
    r"|(?<=\bBearer )[\w.~+/=-]{8,}"
    r"|\b(hf_\w{30,}|gh[pousr]_\w{30,}|github_pat_\w{30,}|sk-[\w-]{20,}|xox[abps]-[\w-]{10,})"
)
_QUERY = re.compile(r"(?<=[?&#])([\w.-]+)(=)([^&\s'\"]+)")
_ASSIGNMENT = re.compile(r"(?<![\w.-])([\w.-]+)(=)('[^']*'|\"[^\"]*\"|[^&;\s]+)")  # as in a connection string
_FLAG = re.compile(r"(?<!\S)(--[\w-]+)([= ])(\S{8,})")  # as in a command line
_HEADER = re.compile(r"(?i)(?<![\w-])(\w+(?:-\w+)+|authorization|cookie)(['\"]?: *['\"]?)([^\r\n'\"]+)")
_SHORTEST = 6  # characters; a shorter secret is not searched for by value, as it would match inside other words

_in_recipe: dict[str, str] = {}  # maps each recipe string that is or contains a secret to its masked form


def is_secret(name: Any, value: Any) -> bool:
    """Whether `value` is a secret, judged mainly by its key's `name`. Each part of a dotted name is checked."""
    if value is None or isinstance(value, bool):
        return False
    for part in map(_snake_case, str(name).split(".")):
        is_token = _TOKEN.fullmatch(part) and not _TEXT_TOKEN.fullmatch(part)
        if is_token and isinstance(value, str) and not _BRACKETED.fullmatch(value):
            return True
        if _KEY.fullmatch(part) and isinstance(value, str) and _looks_random(value):
            return True
        if _PASSWORD.fullmatch(part) or (_SECRET.fullmatch(part) and not isinstance(value, int | float)):
            return True
    return False


def mask(value: Any) -> Any:
    """Returns a copy of `value` with the secrets in its mappings, lists and strings masked."""
    if isinstance(value, Mapping):
        return {key: MASK if is_secret(key, item) else mask(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [mask(item) for item in value]
    if isinstance(value, str):
        value = _QUERY.sub(_mask_query, _IN_TEXT.sub(MASK, value))
        value = _FLAG.sub(_mask_header, value)
        return _HEADER.sub(_mask_header, _ASSIGNMENT.sub(_mask_assignment, value))
    return value


def remember(recipe: Mapping[str, Any]) -> None:
    """Records this recipe's secret values, so that `hide_known` can find them in any text."""
    _in_recipe.clear()
    _in_recipe.update((text, shown) for text, shown in _values(recipe) if text != shown and len(text) >= _SHORTEST)


def hide_known(text: str) -> str:
    """Masks only the secrets that `remember` recorded, so that text that merely looks like a secret is unchanged."""
    for secret in sorted(_in_recipe, key=len, reverse=True):
        text = text.replace(secret, _in_recipe[secret])
    return text


def scrub(message: str) -> str:
    """Masks both the recipe's known secrets and anything else in `message` that looks like a secret."""
    return mask(hide_known(message))


def _values(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _values(item, f"{name}.{key}")
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _values(item, name)
    elif is_secret(name, value):
        yield str(value), MASK
    elif isinstance(value, str):
        yield value, mask(value)


def _looks_random(text: str) -> bool:
    """Whether `text` has 12 or more alphanumerics in a row, not all letters, and no dot (as a file name would)."""
    return "." not in text and any(not word.isalpha() for word in re.findall(r"[A-Za-z0-9]{12,}", text))


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[-\s]+", "_", name).lower()


def _mask_query(match: re.Match[str]) -> str:
    name, equals, value = match.groups()
    return name + equals + MASK if is_secret(name, value) or _SIGNATURE.fullmatch(_snake_case(name)) else match[0]


def _mask_header(match: re.Match[str]) -> str:
    name, colon, value = match.groups()
    return name + colon + (MASK if is_secret(name, value) else mask(value))


def _mask_assignment(match: re.Match[str]) -> str:
    """Masks the value of a secret `name=value`. A `*_token` is skipped, as chat templates set such variables."""
    name, equals, value = match.groups()
    is_hidden = is_secret(name, value) and not _snake_case(name).endswith("_token")
    return name + equals + MASK if is_hidden else match[0]
