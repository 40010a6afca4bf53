"""Stop strings are found where decoding the whole answer finds them, for far less."""

import random

import pytest
from tokenizers import decoders

from upweight.models.decoder import has_stop_string

# Whole pieces, tokens without text, and characters that are spelled in byte tokens.
PIECES = [["▁a"], ["b"], ["▁end▁of▁it"], [""], [""] * 20, ["▁"]]
PIECES += [[f"<0x{byte:02X}>" for byte in letter.encode()] for letter in "\né语🙂🙂"]
SENTENCEPIECE = decoders.Sequence(
    [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
).decode


def byte_level(tokens):
    spelled = (bytes.fromhex(t[3:5]) if t[:1] == "<" else t.encode() for t in tokens)
    return b"".join(spelled).decode(errors="replace").replace("▁", " ")


@pytest.mark.parametrize("decode", [SENTENCEPIECE, byte_level])
def test_it_ends_at_the_same_token(decode):
    draws = random.Random(0)
    for _ in range(300):
        pieces = draws.choices(draws.choice([PIECES, PIECES[-5:]]), k=40)
        tokens = [token for piece in pieces for token in piece]
        text = decode(tokens)
        place = draws.randrange(len(text))
        stop = [text[place : place + draws.randint(1, 6)], "never"]
        for end in range(1, len(tokens) + 1):
            expected = any(string in decode(tokens[:end]) for string in stop)
            assert has_stop_string(decode, stop, tokens[:end], new=1) == expected
            if expected:
                break
        assert has_stop_string(decode, stop, tokens, new=len(tokens) - end + 1)


def test_the_work_for_a_token_does_not_grow_with_the_answer():
    def decoded(length):
        counts = []

        def decode(tokens):
            counts.append(len(tokens))
            return SENTENCEPIECE(tokens)

        assert not has_stop_string(decode, ["\n\nUser:"], ["▁a", "b"] * length, new=1)
        return sum(counts)

    assert decoded(50) == decoded(5000) < 50
