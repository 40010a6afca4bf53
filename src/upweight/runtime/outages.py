"""Telling an outage from any other error that users' code raises."""

# By name, so that no client's library has to be imported.
_OUTAGES = {
    *("ConnectionError", "gaierror", "URLError", "SSLError"),  # The first is also requests'.
    *("Timeout", "TransportError", "ClientConnectionError"),  # requests, httpx, aiohttp
    *("APIConnectionError", "OutOfMemoryError"),  # OpenAI's and Anthropic's clients, torch
}
_STATUSES = {401, 402, 403, 408, 429, 502, 503, 504, 529}
"""Not 400 or 500, which are how a server refuses or crashes on one input."""


def is_outage(error: BaseException) -> bool:
    """Whether it, or an error behind it, says that a service could not be reached or was busy.

    A TimeoutError or a broken pipe does not: an answer's own code causes those in a sandbox.
    """
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain:
        chain.append(link)
        link = link.__cause__ or link.__context__
    return any(map(_tells_of_outage, chain))


def _tells_of_outage(error: BaseException) -> bool:
    for holder in (error, getattr(error, "response", None)):
        for name in ("status_code", "status", "code"):
            if isinstance(status := getattr(holder, name, None), int) and 400 <= status < 600:
                return status in _STATUSES
    names = {kind.__name__ for kind in type(error).__mro__}
    return bool(names & _OUTAGES) and not isinstance(error, BrokenPipeError)
