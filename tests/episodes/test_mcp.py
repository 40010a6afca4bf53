"""The tools of a real MCP server."""

import shlex
import sys

import pytest
from playing import Stage, call, replies

from upweight.errors import UserError
from upweight.settings.episodes import EpisodeSettings

SERVER = '''
import os
from mcp.server import MCPServer

server = MCPServer("harbour", log_level="CRITICAL")

@server.tool(name="high-tide")
def tide(port: str) -> str:
    """When the water is highest."""
    return {"Ayr": os.environ["TIDE"]}[port]

server.run()
'''


def test_they_are_listed_and_called_and_their_errors_go_to_the_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TIDE", "noon")
    (tmp_path / "server.py").write_text(SERVER)
    tools = f"mcp:{shlex.quote(sys.executable)} server.py"
    stage = Stage(tools=tools)
    turns = [call("high-tide", f'{{"port": "{port}"}}') for port in ("Ayr", "Rome")]
    episodes = stage.run(*turns, "ok", samples=3)
    assert [replies(one)[0] for one in episodes] == ["noon"] * 3
    assert replies(episodes[0])[1].startswith("Error")
    assert episodes[0].episode["failures"] == ["exception"]
    [saved] = EpisodeSettings.parse({"tools": tools}).model_dump()["tools"]
    assert saved.endswith(str(tmp_path / "server.py"))


@pytest.mark.parametrize(
    ("tools", "error"),
    [
        ("mcp:./no-such-program", "did not list its tools"),
        ("mcp:http://localhost/mcp?key=secret", "may hold no password"),
        ("mcp:", "mcp:COMMAND or mcp:URL"),
    ],
)
def test_a_bad_address_is_refused(tools, error):
    with pytest.raises(UserError, match=error):
        Stage(tools=tools)
