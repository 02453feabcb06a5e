"""Takes passwords, tokens and keys out of what a run records about its command, settings and errors.

A secret is known by the name that it is given (`--hf-token X`, `api_key=X`), by its place in a URL or a header, or by
the prefix that its issuer uses. Names are matched by their last word, so `--max-tokens`, `--tokenizer` and
`--token-file` are left alone, as are the special tokens of a vocabulary.
"""

import enum
import functools
import os
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

REDACTED = "[redacted]"

_ALWAYS_SECRET = re.compile(
    r"(passw(o|or|ord|d)?|passwords|passphrase|passcode|secrets?|credentials?|creds|authorization|cookies?|"
    r"(api|access|secret|private)keys?)$"
)
_SECRET_WORDS = frozenset(["pass", "pw", "pwd", "auth", "oauth", "bearer", "jwt", "pat", "sig", "dsn"])
_SECRET_KEY_KINDS = frozenset(
    "access account admin anthropic api app auth aws azure client comet deploy encryption hf hmac kaggle licence "  # noqa: SIM905
    "license master openai private sas secret service shared signing storage subscription wandb".split()
)
_ORDINARY_TOKEN_KINDS = frozenset(
    "add audio begin blank bos class cls delimiter end eod eos eot first image initializer last mask max min n "  # noqa: SIM905
    "newline next num oov pad padding per placeholder prefix sep separator sos special start stop suffix "
    "target unk unknown video".split()
)
_ORDINARY_PASS_KINDS = frozenset(["backward", "band", "first", "forward", "high", "low", "multi", "second", "two"])
# Words that may follow the one that matters, as in `password_value`.
_TRAILING_WORDS = frozenset(["b64", "base64", "hash", "header", "hex", "json", "str", "string", "value"])
_PLAIN_VALUES = frozenset(["", "true", "false", "yes", "no", "on", "off", "none", "null", "auto", "0", "1", REDACTED])
_MAX_PLAIN_DIGITS = 6
_MIN_RANDOM_LENGTH = 16
# A shorter secret is not searched for elsewhere, because it would turn up by chance.
_MIN_SEARCHED_LENGTH = 6
_MIN_SEARCHED_WORD_LENGTH = 12  # a password such as `postgres` also occurs in its ordinary sense

_ISSUED = re.compile(
    r"""(?<![A-Za-z0-9])(?:
        (?:hf_|api_org_|gh[pousr]_|npm_|r8_|gsk_|[sr]k_(?:live|test)_)[A-Za-z0-9]{20,}
      | (?:github_pat_|glpat-|wandb_v1_|xox[abeprs]-|pypi-AgE|ya29\.|AIza)[\w-]{20,}
      | sk-(?=[\w-]{0,200}?[A-Za-z0-9]{16})[\w-]{20,}
      | (?:AKIA|ASIA)[A-Z0-9]{16}
      | eyJ[\w-]{8,2000}\.eyJ[\w-]{8,}\.[\w-]*
      | -----BEGIN[A-Z ]{1,30}PRIVATE\ KEY-----(?s:.*?)(?:-----END[A-Z ]{1,30}-----|\Z)
    )""",
    re.VERBOSE,
)
_WEBHOOK = re.compile(r"""(hooks\.slack\.com/\w+/|discord(?:app)?\.com/api/webhooks/|api\.telegram\.org/bot)[^\s'"]+""")
_AUTHORIZATION = re.compile(r"""(?i)(\bauthorization['"]?\s*[:=]\s*['"]?(?:\w+ +)?|\bbearer +(?=\S{8}))[^\s'",;]+""")
# People leave `@`, `/` and `#` unescaped in passwords, so one reaches to the last `@`. A port is not a password.
_URL_LOGIN = re.compile(r"""(?<=://)([^\s:/'"]{0,256})(?::(?![0-9]+[/?])([^\s'"]{1,512}))?@""")
_BARE_LOGIN = re.compile(r"(?<![^\s=])([\w.-]+:)[^\s/@]+(?=@(?!sha256:)[\w-]+[.:(/])")
_NAME = re.compile(r"""(?<![\w.-])([\w.-]+)(['"]?\]?\s*[=:]\s*|['"],\s*(?=['"])|\ +)""")
_VALUE = re.compile(r"""b?'([^'\n]*)'|b?"([^"\n]*)"|([^\s'"&;,)}]+)""")


class _Suspicion(enum.Enum):
    """What a name says of its value."""

    NONE = enum.auto()
    IF_RANDOM = enum.auto()  # `key`, which is more often that of a dict
    UNLESS_PLAIN = enum.auto()  # `token` and `pass`, which may also be a count, a path or a vocabulary's entry
    ALWAYS = enum.auto()


def redact_command(arguments: Sequence[str]) -> list[str]:
    """A command line without its secrets, in every spelling of an option."""
    redacted, option = [], ""
    for argument in arguments:
        redacted.append(_redact_argument(option, argument))
        # An option such as `--api-keys` takes several values.
        if redacted[-1] != REDACTED or not option.endswith(("keys", "tokens", "passwords", "secrets")):
            option = argument
    return redacted


def redact_settings(value: Any, name: str = "") -> Any:
    """A copy of a value made of JSON's types, without its secrets. `name` is the key that it is stored under."""
    if isinstance(value, float | None):
        return value
    if isinstance(value, dict):
        is_all_secret = _suspicion(name) is _Suspicion.ALWAYS
        return {key: redact_settings(item, name if is_all_secret else key) for key, item in value.items()}
    if isinstance(value, list):
        if _suspicion(name) is _Suspicion.NONE and all(isinstance(item, str) for item in value):
            return redact_command(value)
        return [redact_settings(item, name) for item in value]
    if isinstance(value, str | int) and _is_secret(name, str(value)):
        return REDACTED
    return redact_text(value) if isinstance(value, str) else value


def redact_text(text: str) -> str:
    """Free text, such as a traceback, a URL or a shell command, without its secrets."""
    if len(text) < _MIN_SEARCHED_LENGTH:
        return text
    text = _WEBHOOK.sub(rf"\1{REDACTED}", _ISSUED.sub(REDACTED, text))
    text = _AUTHORIZATION.sub(rf"\1{REDACTED}", text)
    if "@" in text:
        text = _BARE_LOGIN.sub(rf"\1{REDACTED}", _URL_LOGIN.sub(_redact_login, text))
    return _redact_assignments(text)


def redact_info(info: dict[str, Any]) -> dict[str, Any]:
    """The entries of a run's info that may hold secrets, without them. Runs of earlier releases were stored whole."""
    params, error, provenance = redact_settings(info["params"]), info["error"], []
    known = []
    for facts in info["provenance"]:
        provenance.append(facts | {"command": redact_command(facts["command"]), "env": redact_settings(facts["env"])})
        known += _known_secrets(facts["command"], facts["env"])
    if error:
        error = redact_text(error)
    redacted: dict[str, Any] = _without({"params": params, "error": error}, known)
    return redacted | {"provenance": provenance}


def redact_here(value: Any) -> Any:
    """As `redact_settings`, and also without the secrets of this process wherever they turn up, even with no name."""
    return _without(redact_settings(value), _known_secrets(sys.orig_argv, os.environ))


def _known_secrets(command: Sequence[str], environment: Mapping[str, str | None]) -> list[str]:
    """The secrets in a command line and an environment that are distinctive enough to be searched for."""
    known = [text for name, text in environment.items() if text and _is_secret(name, text)]
    for whole, redacted in zip(command, redact_command(command), strict=True):
        if whole != redacted:
            before, *_, after = redacted.split(REDACTED)
            known.append(whole.removeprefix(before).removesuffix(after))
    return [
        text
        for text in known
        if len(text) >= (_MIN_SEARCHED_WORD_LENGTH if text.isalpha() else _MIN_SEARCHED_LENGTH) and text[0] != "/"
    ]


def _without(value: Any, secrets: list[str]) -> Any:
    if not secrets:
        return value
    if isinstance(value, dict):
        return {key: _without(item, secrets) for key, item in value.items()}
    if isinstance(value, list):
        return [_without(item, secrets) for item in value]
    if isinstance(value, str):
        for secret in sorted(secrets, key=len, reverse=True):
            value = value.replace(secret, REDACTED)
    return value


@functools.lru_cache(maxsize=4096)  # a listing meets the same arguments in run after run
def _redact_argument(previous: str, argument: str) -> str:
    # Besides options, some programs take pairs such as `DATA.API_KEY X`. A lone word is more likely a subcommand.
    if re.fullmatch(r"-[\w.-]+|\w+[._]\w[\w.]*", previous) and not argument.startswith("--"):
        if _is_secret(previous, argument):
            return REDACTED
        if previous in ("-u", "--user") and (login := re.fullmatch(r"([^\s:/]+:)\S+", argument)):
            return login[1] + REDACTED
    # The shell has taken the quotes away, so the value reaches to the end of the argument.
    assignment = re.fullmatch(r"((?:[-+~]*[\w.-]+=)?[-+~]*([\w.-]+)=)(.*)", argument, re.DOTALL)
    if assignment and _is_secret(assignment[2], assignment[3]):
        return assignment[1] + REDACTED
    name, _, value = argument.partition("=")
    if re.fullmatch(r"[-+~]*[\w.-]+", name) and _is_secret(name, value):
        return f"{name}={REDACTED}"
    return redact_text(argument)


def _redact_login(match: re.Match[str]) -> str:
    user, password = match[1], match[2]
    is_over_http = match.string.endswith(("http://", "https://"), 0, match.start())
    # Hosts of repositories take a token in place of the user's name.
    if _looks_random(user) or (password is None and is_over_http and user):
        user = REDACTED
    return f"{user}@" if password is None else f"{user}:{REDACTED}@"


def _redact_assignments(text: str) -> str:
    """Redact `name=X`, `name: X`, `"name": "X"`, `--name X` and `'--name', 'X'`."""
    pieces, done = [], 0
    for match in _NAME.finditer(text):
        name, separator = match[1], match[2].strip()
        if match.start() < done or _suspicion(name) is _Suspicion.NONE:
            continue
        if not (value := _VALUE.match(text, match.end())) or not value.lastindex:
            continue
        secret, is_quoted = value[value.lastindex], value.lastindex < 3
        if "=" in separator or (":" in separator and (is_quoted or _suspicion(name) is _Suspicion.ALWAYS)):
            is_given = True
        elif name.startswith("-"):
            is_given = not secret.startswith("--")
        else:  # prose, in which "token: expected" gives nothing away and "token 8f3a..." does
            is_given = _looks_random(secret) or (":" in separator and (len(_words(name)) > 1 or _is_mixed(secret)))
        is_scheme = text.startswith(f" {REDACTED}", value.end())  # as in "Authorization: Bearer"
        if is_given and not is_scheme and _is_secret(name, secret):
            pieces += [text[done : value.start(value.lastindex)], REDACTED]
            done = value.end(value.lastindex)
    return "".join([*pieces, text[done:]])


def _is_secret(name: str, value: str) -> bool:
    suspicion = _suspicion(name)
    if suspicion is _Suspicion.NONE or value.lower() in _PLAIN_VALUES:
        return False
    if suspicion is _Suspicion.IF_RANDOM:
        return _looks_random(value)
    is_plain = re.fullmatch(
        rf"[-+]?[0-9]{{1,{_MAX_PLAIN_DIGITS}}}(\.[0-9]+)?(e-?[0-9]+)?|.{{1,3}}|<.*>|\[\w+\]|[.~]?/.*", value
    )
    return suspicion is _Suspicion.ALWAYS or not is_plain


@functools.lru_cache(maxsize=4096)
def _suspicion(name: str) -> _Suspicion:
    words = _words(name)
    while words and (words[-1] in _TRAILING_WORDS or words[-1].isdecimal()):
        words.pop()
    if not words or words[0] in ("no", "ask", "prompt"):  # switches, such as `--no-password`
        return _Suspicion.NONE
    kind, last = ["", *words][-2], words[-1].rstrip("0123456789")
    if _ALWAYS_SECRET.search(last) or (last in ("key", "keys") and kind in _SECRET_KEY_KINDS):
        return _Suspicion.ALWAYS
    if last.endswith("token") or last == "tok":
        is_ordinary = (last.removesuffix("token") or kind) in _ORDINARY_TOKEN_KINDS
        return _Suspicion.IF_RANDOM if is_ordinary else _Suspicion.UNLESS_PLAIN
    if (last in _SECRET_WORDS and kind not in _ORDINARY_PASS_KINDS) or (kind, last) == ("amz", "signature"):
        return _Suspicion.UNLESS_PLAIN
    # A word in the middle, as in `HF_TOKEN_WRITE`, is also that of `token_file` and `token_dropout`.
    is_mentioned = last.endswith(("key", "tokens", "signature")) or any(
        word == "token" or _ALWAYS_SECRET.search(word) for word in words
    )
    return _Suspicion.IF_RANDOM if is_mentioned or "api key" in " ".join(words) else _Suspicion.NONE


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])[0-9]*|[A-Z]?[a-z0-9]+", name)]


def _looks_random(text: str) -> bool:
    """Whether text holds a long unbroken run of letters and digits, and is no path."""
    runs = re.findall(
        rf"[A-Za-z0-9+%]{{{_MIN_RANDOM_LENGTH},}}|[0-9a-f]{{8}}(?:-[0-9a-f]{{4}}){{3}}-[0-9a-f]{{12}}", text
    )
    return not text.startswith(("/", "./", "~/")) and any(map(_is_mixed, runs))


def _is_mixed(text: str) -> bool:
    return any(map(str.isalpha, text)) and any(map(str.isdigit, text))
