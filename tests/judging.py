"""An OpenAI-compatible server on loopback, whose replies a test scripts."""

import json
import threading
from collections import Counter
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from upweight.data.records import Answer
from upweight.judges import server as backend
from upweight.rewards.judged import judge_reward
from upweight.runtime.cache import Cache
from upweight.settings.rewards import RewardSettings


@dataclass
class Raw:
    status: int = 200
    body: str = ""
    headers: dict = field(default_factory=dict)


def says(content, finish="stop", **message):
    choice = {"message": {"content": content, **message}, "finish_reason": finish}
    usage = {"prompt_tokens": 7, "completion_tokens": 3}
    return Raw(body=json.dumps({"choices": [choice], "usage": usage}))


@dataclass
class Call:
    body: dict
    key: str
    headers: dict
    attempt: int = 0
    """How often this record was sent before."""

    @property
    def record(self):
        content = self.body["messages"][-1]["content"]
        text = content if isinstance(content, str) else content[-1]["text"]
        # A reference is sent a plain chat, and no judge's record.
        return json.loads(text) if text.startswith("{") else {"answer": text}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        mock = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        call = Call(body, self.headers["Authorization"].removeprefix("Bearer "), self.headers)
        with mock.lock:
            call.attempt = mock.attempts[str(call.record)]
            mock.attempts[str(call.record)] += 1
            mock.calls.append(call)
            mock.busy += 1
            mock.most_at_once = max(mock.most_at_once, mock.busy)
        reply = mock.script(call)
        with mock.lock:
            mock.busy -= 1
        raw = reply if isinstance(reply, Raw) else says(json.dumps(reply))
        self.send_response(raw.status)
        for name, value in {"Content-Type": "application/json", **raw.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(raw.body.encode())

    def log_message(self, *args):
        pass


class Mock(ThreadingHTTPServer):
    """`script` maps a `Call` to a `Raw` response, or to the JSON that the model writes."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.script = lambda call: {"score": float("good" in call.record["answer"])}
        self.calls, self.attempts = [], Counter()
        self.busy = self.most_at_once = 0
        self.lock, self.over = threading.Lock(), threading.Event()

    def stall(self):
        self.over.wait()
        return Raw()

    def handle_error(self, request, address):
        """A client that has given up closes its socket."""

    def stop(self):
        self.over.set()
        self.shutdown()
        self.server_close()


def reward(mock, options="", **flags):
    given = {"reward": f"judge:{mock.url}{options}", "judge_model": "m", **flags}
    settings = RewardSettings.parse(given)
    return judge_reward(settings.reward[0], settings, Cache(None), "cpu")


def answers(*texts):
    return [Answer("q", str(text)) for text in texts]


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))


@pytest.fixture
def mock(own_cache, monkeypatch):
    monkeypatch.setattr(backend, "FIRST_PAUSE", 0.001)
    for name in ("OPENAI_API_KEY", "UPWEIGHT_JUDGE_KEY"):
        monkeypatch.delenv(name, raising=False)
    server = Mock()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.stop()
