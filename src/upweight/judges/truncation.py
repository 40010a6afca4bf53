"""Noticing a server that cuts long prompts without a word, as Ollama does."""

from collections.abc import Awaitable, Callable

_FEWEST_TOKENS = 200
"""No context is shorter, so a lower count is not a real one."""
_CONTEXT_SIZES = {2**power + offset for power in range(10, 21) for offset in range(-1, 5)}
"""Where servers cut: at a power of two, give or take the few tokens that they keep."""


class TruncationCheck:
    """A cut prompt's token count stays the same when the prompt is made longer.

    That test costs a call, so it is made only where the count is suspect.
    """

    def __init__(self) -> None:
        self._limits: set[int] = set()
        self._most_characters = 5.5
        """For each token of a prompt that was read whole. English has about 4.5."""

    async def is_cut(
        self, characters: int, tokens: int, count_longer: Callable[[], Awaitable[int]]
    ) -> bool:
        if tokens < _FEWEST_TOKENS or tokens in self._limits:
            return tokens in self._limits
        if tokens in _CONTEXT_SIZES or characters > 1.1 * self._most_characters * tokens:
            if await count_longer() == tokens:
                self._limits.add(tokens)
                return True
            self._most_characters = max(self._most_characters, characters / tokens)
        return False
