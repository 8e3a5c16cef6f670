"""The forms that Kubernetes allows for names and labels."""

import re

from .errors import InputError

_LABEL = r"[a-z0-9](?:[a-z0-9-]*[a-z0-9])?"
_DNS_LABEL = re.compile(_LABEL)
_DNS_SUBDOMAIN = re.compile(rf"{_LABEL}(?:\.{_LABEL})*")
_WORD = re.compile(r"[A-Za-z0-9](?:[\w.-]*[A-Za-z0-9])?", re.ASCII)
_WORD_ALPHABET = "letters, digits, dashes, underscores and dots"


def check_name(text: str) -> str:
    """Return the name of a pod or a workload: a DNS subdomain."""
    return _check("name", text, _DNS_SUBDOMAIN, 253, "lower-case letters, digits, dashes and dots")


def check_label(text: str) -> str:
    """Return the name of a namespace or a container: a DNS label."""
    return _check("name", text, _DNS_LABEL, 63, "lower-case letters, digits and dashes")


def check_key(text: str) -> str:
    """Return a label's key or a resource's name: a word, after an optional domain and slash."""
    domain, slash, word = text.rpartition("/")
    if slash and (len(domain) > 253 or not _DNS_SUBDOMAIN.fullmatch(domain)):
        raise InputError(f"invalid key {text[:80]!r}: expected a DNS name before the slash")
    _check("key", word, _WORD, 63, _WORD_ALPHABET)
    return text


def check_value(text: str) -> str:
    """Return a label's value, which may be empty."""
    return text and _check("value", text, _WORD, 63, _WORD_ALPHABET)


def _check(noun: str, text: str, form: re.Pattern[str], longest: int, alphabet: str) -> str:
    if not text:
        raise InputError(f"a {noun} is required")
    if len(text) > longest or not form.fullmatch(text):
        raise InputError(
            f"invalid {noun} {text[:80]!r}: expected up to {longest} {alphabet}, "
            "starting and ending with a letter or digit"
        )
    return text
