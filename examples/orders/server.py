"""The order desk's tools as an MCP server: python server.py TASKS.jsonl..."""

import json
import sys
from pathlib import Path

from mcp.server import MCPServer

ROWS = [json.loads(line) for file in sys.argv[1:] for line in Path(file).read_text().splitlines()]
STATUSES = {row["order"]: row["status"] for row in ROWS}
server = MCPServer("orders", log_level="CRITICAL")


@server.tool()
def look_up(order: int) -> str:
    """Tell what became of an order."""
    return STATUSES.get(order, "no such order")


@server.tool()
def refund(order: int) -> str:
    """Pay an order back."""
    return "done" if order in STATUSES else "no such order"


if __name__ == "__main__":
    server.run()
