"""Which key, and which other headers, a judge's server is sent."""

import os
import re
from collections.abc import Iterable
from urllib.parse import urlsplit

from httpx2 import URL

from upweight.errors import UserError
from upweight.runtime.keys import key_in, openai_headers
from upweight.runtime.terminal import counted
from upweight.settings.judges import KEY_VARIABLE
from upweight.settings.serving import LOOPBACK


def headers_for(url: str, variable: str = KEY_VARIABLE) -> dict[str, str]:
    """OpenAI's key and headers were given for one provider, so no other is sent them."""
    own = key_in(_variable_of(url)) or key_in(variable)
    is_local = not own and urlsplit(url).hostname in LOOPBACK and key_in("OPENAI_API_KEY")
    openai = ("https://api.openai.com", os.environ.get("OPENAI_BASE_URL", "").strip())
    is_openai = is_local or origin(url) in map(origin, openai)
    key = own or (is_openai and key_in("OPENAI_API_KEY")) or "none"
    others = openai_headers().items() if is_openai else ()
    return {"authorization": f"Bearer {key}"} | {name.lower(): value for name, value in others}


def require_unshared_key(urls: Iterable[str]) -> None:
    """One provider's key must not go to another."""
    remote = {_variable_of(url) for url in urls if urlsplit(url).hostname not in LOOPBACK}
    unset = sorted(name for name in remote if not key_in(name))
    if len(unset) > 1 and key_in(KEY_VARIABLE):
        raise UserError(
            f"{KEY_VARIABLE} would go to the judges on {counted(len(unset), 'host')}. "
            f"Unset it, and give each host that needs a key its own: {', '.join(unset)}."
        )


def origin(url: str | URL) -> tuple[str, str, int | None]:
    parts = URL(url)
    return parts.scheme, parts.host, parts.port


def _variable_of(url: str) -> str:
    host = re.sub(r"\W", "_", urlsplit(url).hostname or "", flags=re.ASCII)
    return f"{KEY_VARIABLE}_{host.upper()}"
