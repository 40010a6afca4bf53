"""Where keys go, and that no spelling of one comes back."""

import base64
import html
import json
import threading
from urllib.parse import quote

import pytest
from judging import Mock, Raw, answers, reward, says

from upweight.errors import UserError
from upweight.judges.credentials import headers_for, require_unshared_key
from upweight.runtime.keys import redacted
from upweight.settings.rewards import RewardSettings

KEY = 'Zq7/Lm+4"xW\\n9&Rt%41=Vb2Kd8Hs'
SPELLINGS = {
    "plain": str,
    "upper case": str.upper,
    "cut": lambda key: key[:20],
    "wrapped": lambda key: f"{key[:9]}\n{key[9:]}",
    "json": lambda key: json.dumps(key)[1:-1].replace("/", "\\/"),
    "json twice": lambda key: json.dumps(json.dumps(key))[3:-3],
    "unicode escapes": lambda key: "".join(f"\\u{ord(c):04X}" for c in key),
    "url": lambda key: quote(key, safe=""),
    "url twice": lambda key: quote(quote(key, safe=""), safe=""),
    "url of json": lambda key: quote(json.dumps(key)[1:-1], safe=""),
    "html": html.escape,
    "entities": lambda key: "".join(f"&#{ord(c)};" for c in key),
    "hex": lambda key: key.encode().hex(),
    **{
        f"base64 after {lead!r}": lambda key, lead=lead: base64.urlsafe_b64encode(
            (lead + key).encode()
        ).decode()
        for lead in ("", "Bearer ", "a:")
    },
}
OPENAI = {
    "OPENAI_API_KEY": "sk-for-openai",
    "OPENAI_ORG_ID": "org-of-ours",
    "OPENAI_PROJECT_ID": "proj-of-ours",
    "OPENAI_CUSTOM_HEADERS": "X-Gate: gate-pass-123\nX-Team: a:b",
    "OPENAI_BASE_URL": "https://gate.invalid/v1",
}


@pytest.fixture
def openai(mock, monkeypatch):
    for name, value in OPENAI.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_no_spelling_of_a_key_is_left(spelling, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    before, _, after = redacted(f"Bad key {SPELLINGS[spelling](KEY)} given").partition("***")
    assert before.startswith("Bad key ") and after.endswith(" given")
    assert len(before + after) <= len("Bad key  given") + 14 * spelling.startswith("base64")


def test_words_that_a_placeholder_holds_are_left(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-no-key-required")
    monkeypatch.setenv("VLLM_API_KEY", "EMPTY")
    assert redacted(text := "No key required: it is empty.") == text


@pytest.mark.parametrize("echo", [says, lambda t: says(None, refusal=t), lambda t: Raw(500, t)])
def test_an_echo_reaches_no_failure(mock, openai, monkeypatch, echo):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    said = f"{quote(KEY)} gate-pass-123 org-of-ours"
    mock.script = lambda call: echo(said) if call.record["answer"] == "a" else {"score": 1}
    [failure] = reward(mock, judge_retries=0).score(answers("a"))
    assert "*** *** ***" in failure.reason


@pytest.mark.parametrize(
    ("url", "is_openai"),
    [
        ("https://api.openai.com/v1", True),
        ("https://gate.invalid:443/v2", True),
        ("http://localhost:1/v1", True),
        ("http://api.openai.com/v1", False),
        ("https://gate.invalid:8443/v1", False),
        ("https://other.invalid/v1", False),
    ],
)
def test_openais_headers_go_where_its_key_does(openai, url, is_openai):
    all_of_them = ["Bearer sk-for-openai", "org-of-ours", "proj-of-ours", "gate-pass-123", "a:b"]
    assert list(headers_for(url).values()) == (all_of_them if is_openai else ["Bearer none"])


def test_a_server_with_its_own_key_gets_nothing_of_openais(mock, openai, monkeypatch):
    reward(mock).score(answers("a"))
    monkeypatch.setenv("UPWEIGHT_JUDGE_KEY", "its-own")
    reward(mock).score(answers("b"))
    first, second = (str(call.headers) for call in mock.calls)
    for secret in ("sk-for-openai", "of-ours", "gate-pass"):
        assert secret in first and secret not in second


def test_one_key_does_not_go_to_two_providers(mock, monkeypatch):
    urls = ["https://a.invalid/v1", "https://b-c.invalid/v1", mock.url]
    monkeypatch.setenv("UPWEIGHT_JUDGE_KEY", "for-a")
    with pytest.raises(UserError, match="UPWEIGHT_JUDGE_KEY_B_C_INVALID"):
        require_unshared_key(urls)
    monkeypatch.setenv("UPWEIGHT_JUDGE_KEY_B_C_INVALID", "for-b")
    require_unshared_key(urls)
    assert [headers_for(url)["authorization"][-5:] for url in urls[:2]] == ["for-a", "for-b"]


def test_a_redirect_is_followed_only_within_the_server(mock, openai):
    other = Mock()
    threading.Thread(target=other.serve_forever, args=(0.01,), daemon=True).start()
    mock.script = lambda call: {"score": 1} if call.attempt else Raw(307, "", {"Location": "/v2"})
    assert reward(mock).score(answers("a")) == [1]
    mock.script = lambda call: Raw(307, "", {"Location": other.url})
    with pytest.raises(UserError, match="redirects to"):
        reward(mock).score(answers("b"))
    other.stop()
    assert not other.calls


def test_a_key_in_a_urls_path_is_refused(mock, monkeypatch):
    monkeypatch.setenv("UPWEIGHT_JUDGE_KEY", "abcd1234efgh")
    with pytest.raises(UserError, match="saved and logged") as error:
        RewardSettings.parse({"reward": f"judge:{mock.url}/abcd1234efgh", "judge_model": "m"})
    assert "abcd" not in str(error.value)
