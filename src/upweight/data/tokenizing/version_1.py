"""How a chat's answer is laid out under `data_version: 1`, for the runs that began with it.

The template writes only the prompt. The answer is its bare text and one end token.
"""

from typing import Any

from upweight.data.tokenizing.template import ANSWER, QUESTION, ChatTemplate


def around_answer(template: ChatTemplate, tokenizer: Any, eos: int) -> tuple[str, int]:
    """The whitespace before an answer, and the control token after it or else EOS."""
    before, _, after = template.probe(QUESTION, ANSWER).partition(ANSWER["content"])
    gap = before.removeprefix(template.probe(QUESTION, prompt=True))
    ids = tokenizer.encode(after.lstrip(), add_special_tokens=False)
    controls = tokenizer.added_tokens_decoder.keys() - {tokenizer.unk_token_id}
    # Sentencepiece may put a space first.
    first = next((token for token in ids if tokenizer.decode(token).strip()), None)
    return gap if gap.isspace() else "", first if first is not None and first in controls else eos
