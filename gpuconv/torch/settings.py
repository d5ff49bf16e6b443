"""An operator takes no nested or optional values, so a call's checked options travel as text."""

import ast
import functools
from dataclasses import dataclass, field
from typing import Any

from gpuconv.calls import REMEMBERED_CALLS
from gpuconv.families import FAMILIES
from gpuconv.options import Options, check_choice, parse_options


def checked_settings(keywords: dict[str, Any]) -> str:
    """In one spelling, and with the channels first. `channels_last` is for the result's memory."""
    return _checked(_Spelling(repr(keywords), keywords))


def encode(keywords: dict[str, Any]) -> str:
    return repr(keywords)


def decode(settings: str) -> dict[str, Any]:
    """Keywords for `call_in`, and `channels_last`."""
    return _decode(settings).copy()


@functools.lru_cache(REMEMBERED_CALLS)
def options_of(settings: str) -> Options:
    keywords = decode(settings)
    del keywords["algorithm"], keywords["channels_last"]
    return parse_options(**keywords)


@functools.lru_cache(REMEMBERED_CALLS)
def _decode(settings: str) -> dict[str, Any]:
    return dict(ast.literal_eval(settings))


@dataclass(frozen=True)
class _Spelling:
    """Compared as text, since Python holds 1, 1.0 and True to be equal."""

    text: str
    keywords: dict[str, Any] = field(compare=False)


@functools.lru_cache(REMEMBERED_CALLS)
def _checked(spelling: _Spelling) -> str:
    keywords = spelling.keywords.copy()
    algorithm = check_choice("algorithm", keywords.pop("algorithm"), (None, *FAMILIES))
    others = {"algorithm": algorithm, "channels_last": keywords.pop("channels_last")}
    options = parse_options(**keywords)
    del keywords["layout"]
    return encode({name: getattr(options, name) for name in keywords} | others)
