"""A sample as plain text, for a terminal or a tracker."""

from upweight.data.messages import message_text
from upweight.data.records import Prompt
from upweight.evaluation.records import Output
from upweight.evaluation.sample_display import shown_turns


def prompt_text(prompt: Prompt) -> str:
    if isinstance(prompt, str):
        return prompt
    return "\n".join(f"{turn['role']}: {message_text(turn)}" for turn in prompt)


def answer_text(output: Output) -> str:
    """For an episode, all its turns."""
    if not output.episode:
        return output.completion
    return "\n".join(f"{turn.speaker}: {turn.text}" for turn in shown_turns(output))
