"""A row for each message, with the id of the one that it answers, as OpenAssistant has them."""

from collections.abc import Sequence

from upweight.data.cells import verdict
from upweight.data.chats import standard_role
from upweight.data.columns import all_columns
from upweight.data.reading.conversions.conversion import Conversion, Converted, Values, without
from upweight.data.rows import CellError, Row, quote
from upweight.settings.data import ReadSettings


def find_message_trees(sample: Sequence[Row], settings: ReadSettings) -> Conversion | None:
    """Each of the assistant's messages becomes the conversation that leads to it."""
    if settings.prompt_column or not {"message_id", "parent_id", "role", "text"}.issubset(
        all_columns(sample)
    ):
        return None
    branches: dict[str, list[Values]] = {}

    def convert(row: Values) -> Converted:
        if (parent := row.get("parent_id")) and parent not in branches:
            raise CellError(
                f"it answers the message {quote(parent)}, which is not above it. "
                "Give whole trees, with each message before its replies."
            )
        message = {"role": standard_role(row["role"]), "content": row["text"]}
        if message["role"] not in ("system", "user", "assistant"):
            raise CellError(f"the role {quote(row['role'])} must be 'prompter' or 'assistant'.")
        branch = branches[row["message_id"]] = [*(branches[parent] if parent else []), message]
        if message["role"] == "assistant":
            converted = without(row, "role", "text") | {"messages": branch}
            yield "a deleted answer" if verdict(row.get("deleted")) else converted

    return Conversion("trees of messages", convert)
