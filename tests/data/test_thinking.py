import pytest

from upweight.data.thinking import opens_thinking, split_thinking

ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|start|>assistant<|channel|>final<|message|>"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" Oslo\n", ("", "Oslo", False)),
        ("<think>\nBergen?\n</think>\n\nOslo", ("Bergen?", "Oslo", False)),
        ("<think>\n\n</think>\n\nOslo", ("", "Oslo", False)),
        ("Bergen?\n</think>Oslo", ("Bergen?", "Oslo", False)),
        ("<think>Oslo", ("Oslo", "", True)),
        ("<think>a</think>Os<think>b</think>lo", ("a\nb", "Oslo", False)),
        ("<think>a</think>b</think>Oslo", ("a\nb", "Oslo", False)),
        ("[THINK]a[/THINK]Oslo", ("a", "Oslo", False)),
        ("<|channel>thought\na\n<channel|>Oslo", ("a", "Oslo", False)),
        (f"{ANALYSIS}a<|end|>{FINAL}Oslo<|return|>", ("a", "Oslo", False)),
        (f"{ANALYSIS}Oslo<|end|>", ("Oslo", "", True)),
        ("<|channel|>final<|message|>Oslo", ("", "Oslo", False)),
        ("<|channel|>commentary to=f <|constrain|>json<|message|>{}", ("{}", "", True)),
        ("<|content_thinking|>a<|end_message|><|content_text|>Oslo", ("a", "Oslo", False)),
    ],
)
def test_thinking_is_told_from_the_answer(text, expected):
    assert split_thinking(text) == expected


def test_a_block_that_the_prompt_opened_lasts_until_it_is_closed():
    assert split_thinking("Oslo", opened=True) == ("Oslo", "", True)
    assert split_thinking("a</think>Oslo", opened=True) == ("a", "Oslo", False)
    assert opens_thinking("assistant\n<think>\n")
    assert opens_thinking(ANALYSIS)
    for prompt in ("<think>\n\n</think>\n\n", "Use <think> tags.", f"{ANALYSIS}a<|end|>{FINAL}"):
        assert not opens_thinking(prompt)
