"""The tools of an MCP server, as async functions."""

import asyncio
import atexit
import functools
import json
import os
import shlex
import sys
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from upweight.errors import UserError
from upweight.runtime.event_loop import event_loop
from upweight.runtime.keys import redacted
from upweight.settings.episodes import MCP, MCP_KEY_VARIABLE

_START_SECONDS, _STOP_SECONDS = 120.0, 5.0


class ToolError(Exception):
    """What a server's tool reported."""


@functools.cache
def mcp_tools(address: str) -> list[Callable[..., Any]]:
    """Connects, and stays connected until the program ends. Each function has a `schema`."""
    try:
        from mcp import Client
    except ImportError:
        raise UserError(f"--tools {MCP} needs the SDK: pip install 'upweight[mcp]'.") from None
    ready: Future[list[Callable[..., Any]]] = Future()
    loop, is_over = event_loop(), asyncio.Event()

    async def hold() -> None:
        """The SDK's connection must be opened and closed by one task."""
        try:
            async with Client(_transport(address.removeprefix(MCP))) as client:
                ready.set_result([_function(client, tool) for tool in await _listed(client)])
                await is_over.wait()
        except Exception as error:
            if not ready.done():
                ready.set_exception(error)

    def close() -> None:
        loop.call_soon_threadsafe(is_over.set)
        with suppress(Exception):
            holder.result(_STOP_SECONDS)

    holder = asyncio.run_coroutine_threadsafe(hold(), loop)
    try:
        tools = ready.result(_START_SECONDS)
    except Exception as error:
        holder.cancel()
        raise UserError(
            f"The server {address} did not list its tools ({redacted(repr(_innermost(error)))}). "
            f"Check that the command starts it, or that the URL and {MCP_KEY_VARIABLE} are right."
        ) from None
    atexit.register(close)
    if not tools:
        raise UserError(f"The server {address} has no tools. Give another.")
    return tools


def _transport(place: str) -> Any:
    import httpx2
    from mcp import StdioServerParameters, stdio_client
    from mcp.client.streamable_http import streamable_http_client

    if place.startswith(("http://", "https://")):
        key = os.environ.get(MCP_KEY_VARIABLE)
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        http = httpx2.AsyncClient(headers=headers, timeout=None)  # --tool-timeout limits a call.
        return streamable_http_client(place, http_client=http)
    program, *arguments = shlex.split(place)
    server = StdioServerParameters(command=program, args=arguments, env=dict(os.environ))
    return stdio_client(
        server, errlog=sys.__stderr__ or sys.stderr
    )  # A notebook's stderr is no file.


async def _listed(client: Any) -> list[Any]:
    page = await client.list_tools()
    tools = list(page.tools)
    while page.next_cursor:
        page = await client.list_tools(cursor=page.next_cursor)
        tools += page.tools
    return tools


def _function(client: Any, tool: Any) -> Callable[..., Any]:
    async def call(**arguments: Any) -> str:
        result = await client.call_tool(tool.name, arguments)
        texts = [getattr(part, "text", f"[{part.type} not shown]") for part in result.content]
        if not texts and result.structured_content is not None:
            texts = [json.dumps(result.structured_content, ensure_ascii=False)]
        if result.is_error:
            raise ToolError("\n".join(texts))
        return "\n".join(texts)

    described = {"description": tool.description or tool.name, "parameters": tool.input_schema}
    call.__name__ = tool.name
    vars(call)["schema"] = {"type": "function", "function": {"name": tool.name, **described}}
    return call


def _innermost(error: BaseException) -> BaseException:
    return _innermost(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
