"""The routes of one vLLM server."""

import asyncio
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx2

from upweight.errors import UserError
from upweight.runtime.keys import key_in, redacted
from upweight.settings.serving import KEY_VARIABLE, SIGNED

Json = dict[str, Any]

TOO_LONG = "Raise its --max-model-len, or lower --max-prompt-tokens or --max-completion-tokens."
_TRANSIENT = (408, 429, 502, 503, 504)
_QUICK_SECONDS = 30.0
"""The timeout for connecting and for listing models, neither of which waits for the engine."""
_OWN_WEIGHTS = "default"
"""vLLM's weight version until a trainer sets another."""


class Unavailable(Exception):
    """A server gave no answer, and may give one later."""


class ServerRefusal(UserError):
    """A server answered a request with an error."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class ServedWeights:
    """Weights in a folder that the servers can read."""

    folder: Path
    owner: str
    """Tells one run's adapters from another's, on a server that they share."""
    is_adapter: bool
    starting: Path | None = None
    """The untrained weights, where the server's own files would not restore its tied head."""

    @property
    def name(self) -> str:
        """Unique to these weights, since vLLM keys its prefix cache on the name."""
        return f"{self.owner}-{self.folder.name}"


class VLLMServer:
    """One server, and what is known of its state. Its `client` must be open during a call."""

    client: httpx2.AsyncClient

    def __init__(self, url: str, timeout: float) -> None:
        self.url, self._timeout = url, timeout
        self.base: Json = {}
        """Its card for the model that it was started with."""
        self.model: str | None = None
        """The name to ask for. None until it is known to hold the right weights."""
        self.signed_name: str | None = None
        self.takes_weights: bool | None = None
        """Whether it has vLLM's routes for replacing all weights. None until it is asked."""

    @property
    def root(self) -> str:
        """The hub id or the folder that it was started with."""
        return str(self.base.get("root") or self.base["id"])

    @property
    def served(self) -> str:
        """`root` without any key in it, for messages."""
        return redacted(self.root)

    def connect(self) -> httpx2.AsyncClient:
        key = key_in(KEY_VARIABLE)
        self.client = httpx2.AsyncClient(
            base_url=self.url,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
        )
        return self.client

    async def hold(self, weights: ServedWeights | None) -> None:
        """Have it serve these weights, or with None its own, whatever it served before."""
        names = await self._models()
        if weights and weights.is_adapter:
            if weights.name not in names:
                await self._load_adapter(weights)
            await self._unload_adapters(weights.owner, set(names) - {weights.name})
        elif weights:
            await self._set_version(weights.name)  # First, in case the reload fails halfway.
            await self._reload(str(weights.folder))
        self.model = weights.name if weights and weights.is_adapter else self.base["id"]

    async def release(self, weights: ServedWeights) -> None:
        """Leave it as it was started."""
        names = await self._models()
        if weights.is_adapter:
            await self._unload_adapters(weights.owner, set(names))
            return
        if await self._version() not in (None, weights.name):
            return
        if weights.starting:
            await self._reload(str(weights.starting))
        await self._reload(self.root)
        await self._set_version(_OWN_WEIGHTS)

    async def require_version(self, weights: ServedWeights | None) -> None:
        """Whoever replaces all weights also sets their version, so that others can tell."""
        expected = weights.name if weights and not weights.is_adapter else _OWN_WEIGHTS
        if await self._version() not in (None, expected):
            raise UserError(
                f"The weights on the server at {self.url} were replaced, by another run or by a "
                "restart. A run that trains all weights needs a server to itself. If such a run "
                "was killed, restart the server. Then go on."
            )

    async def ask(self, route: str, body: Json) -> Json:
        """Post a request to the model or adapter that `hold` chose."""
        try:
            return self._json(await self._call("POST", route, body | {"model": self.model}))
        except ServerRefusal as refusal:
            # A server that has restarted lacks the adapter, and one whose engine died says 500.
            if refusal.status in (404, 500):
                raise Unavailable(str(refusal)) from None
            if re.search("context length|max_model_len", str(refusal)):
                raise UserError(f"{refusal} {TOO_LONG}") from None
            raise

    async def _models(self) -> list[str]:
        remedy = "Give the URL of a server that `upweight serve` or `vllm serve` started."
        try:
            listed = self._json(await self._call("GET", "/v1/models", wait=_QUICK_SECONDS))
            base = next(card for card in listed["data"] if not card.get("parent"))
            names = [card["id"] for card in listed["data"]]
        except ServerRefusal as refusal:
            if refusal.status in (401, 403):
                remedy = f"Put its key in the environment variable {KEY_VARIABLE}."
            raise UserError(f"{refusal} {remedy}") from None
        except (KeyError, TypeError, AttributeError, StopIteration):
            raise UserError(f"The server at {self.url} lists no model. {remedy}") from None
        signed = next((name for name in names if re.fullmatch(rf"{SIGNED}\w{{16}}", name)), None)
        if self.base and (base.get("root"), signed) != (self.base.get("root"), self.signed_name):
            raise UserError(
                f"The server at {self.url} had {self.served}, and came back with other weights, "
                f"from {redacted(str(base.get('root')))}. Start it as before."
            )
        self.base, self.signed_name = base, signed
        return names

    async def _version(self) -> str | None:
        if self.takes_weights is False:
            return None
        try:
            version = self._json(await self._call("GET", "/weight_info")).get("weight_version")
        except ServerRefusal:
            version = None
        self.takes_weights = self.takes_weights or version is not None
        return version

    async def _set_version(self, version: str) -> None:
        if await self._version() is not None:
            await self._call("POST", "/update_weight_version", {"new_version": version})

    async def _load_adapter(self, weights: ServedWeights) -> None:
        body: Json = {"lora_name": weights.name, "lora_path": str(weights.folder)}
        # PEFT stacks the experts' adapters, and vLLM must be told so. Other models ignore this.
        body |= {"is_3d_lora_weight": True}
        try:
            await self._call("POST", "/v1/load_lora_adapter", body)
        except ServerRefusal as refusal:
            if weights.name in await self._models():  # An earlier try timed out, but got through.
                return
            await self._call("GET", "/health")
            raise UserError(
                f"{refusal} To take the adapter, it must read {weights.folder.parent} under that "
                "very path, and have the flags that `upweight serve --dry-run` prints for this "
                "--model and --lora-rank."
            ) from None

    async def _unload_adapters(self, owner: str, names: set[str]) -> None:
        for name in sorted(names):
            if name.startswith(f"{owner}-"):
                try:
                    await self._call("POST", "/v1/unload_lora_adapter", {"lora_name": name})
                except ServerRefusal as refusal:
                    if refusal.status != 404:
                        raise

    async def _reload(self, path: str) -> None:
        body = {"method": "reload_weights", "kwargs": {"weights_path": path}}
        try:
            await self._call("POST", "/collective_rpc", body)
            reset = self._json(await self._call("POST", "/reset_prefix_cache"))
        except ServerRefusal as refusal:
            await self._call("GET", "/health")
            raise UserError(
                f"{refusal} To take all weights, it must read {path} under that very path, and "
                "be started by `upweight serve --lora-rank 0`."
            ) from None
        if not reset.get("success"):
            raise Unavailable(
                f"The server at {self.url} is still answering other requests with its old weights."
            )

    async def _call(
        self, method: str, route: str, body: Json | None = None, wait: float | None = None
    ) -> httpx2.Response:
        seconds = min(wait or self._timeout, self._timeout)
        limits = httpx2.Timeout(None, connect=_QUICK_SECONDS)
        try:
            async with asyncio.timeout(seconds):
                reply = await self.client.request(method, route, json=body, timeout=limits)
        except TimeoutError:
            raise Unavailable(
                f"The server at {self.url} did not answer in {seconds:g} s (--server-timeout)."
            ) from None
        except httpx2.RequestError as error:
            reason = redacted(str(error)).rstrip(".") or type(error).__name__
            raise Unavailable(f"The server at {self.url} cannot be reached ({reason}).") from None
        if reply.is_success:
            return reply
        said = f"The server at {self.url} answered {route} with {reply.status_code}: "
        said += f"{_reason(reply)}."
        if reply.status_code in _TRANSIENT:
            raise Unavailable(said)
        raise ServerRefusal(said, reply.status_code)

    def _json(self, reply: httpx2.Response) -> Json:
        try:
            return dict(reply.json())
        except (ValueError, TypeError):
            raise ServerRefusal(f"The server at {self.url} does not answer as vLLM does.") from None


def _reason(reply: httpx2.Response) -> str:
    try:
        text = str(reply.json()["error"]["message"])
    except (ValueError, KeyError, TypeError):
        text = reply.reason_phrase
    return re.sub(r"\s+", " ", redacted(text[:10_000]))[:400].rstrip(". ")
