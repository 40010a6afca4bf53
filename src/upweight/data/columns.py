"""Which column plays which role, going by its name."""

import difflib
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from upweight.data import sentence_column
from upweight.data.cells import is_unscored
from upweight.data.rows import Row, quote
from upweight.errors import UserError
from upweight.settings.base import flag
from upweight.settings.data import ReadSettings

_NAMES = {
    "prompt": "prompt prompt_or_input_text instruction question query input inputs problem "
    "prompt_text input_text prompts prefix request user user_message message document article "
    "history context source text",
    "messages": "messages conversations conversation chat",
    "completion": "completion completions response responses output answer references reply "
    "generation generated_text completion_text response_text output_text suffix assistant "
    "target targets answers solution reference gold summary",
    "reward": "reward rewards score scores rating ratings stars thumbs thumbs_up thumb "
    "final_reward user_rating",
    # These often hold something else, so they are scores only if their values read as such.
    "maybe_reward": "label feedback user_feedback vote liked helpful correct is_correct grade",
    "chosen": "chosen chosen_response response_chosen chosen_completion preferred",
    "rejected": "rejected rejected_response response_rejected rejected_completion dispreferred",
    "chosen_reward": "chosen_reward reward_chosen chosen_score score_chosen chosen_rating",
    "rejected_reward": "rejected_reward reward_rejected rejected_score score_rejected "
    "rejected_rating",
    "corrected": "corrected_answer corrected_response corrected_completion corrected_output "
    "corrected_reply edited_answer edited_response edited_completion edited_output edited_reply "
    "revised_answer revised_response",
    "components": "reward_components",
    "sentences": sentence_column.COLUMN,
    "metadata": "meta_data",
    "input": "input context",
    "image": "image image_path image_file",
    "images": "images image_paths",
    "image_id": "image_id",
}
NAMES = {role: tuple(names.split()) for role, names in _NAMES.items()}
"""Each role's usual names. Where a file has several, the earliest here wins."""

SAMPLE_ROWS = 1000
"""How many rows decide the layout."""

_CONTEXT_NAMES = {
    "system": "system system_prompt system_message system_instruction sys_prompt",
    "history": "history chat_history conversation_history dialogue_history dialog_history",
    "context": "context contexts passage passages",
}
CONTEXT_NAMES = {role: tuple(names.split()) for role, names in _CONTEXT_NAMES.items()}
"""The usual names of the columns that join the prompt."""
ADDED_NAMES = {
    "document": ("document", "article", "story", "paragraph", "background"),
    "input": ("input",),
    "choices": ("choices", "options"),
}
"""Those that join it only where they hold text that it lacks."""
RANKS = ("rank", "ranks", "ranking", "rankings")
MORE_REWARDS = ("overall_score", "overall_rating", "kto_tag")
_SCORE_NAMES = {*NAMES["reward"], *NAMES["maybe_reward"], *MORE_REWARDS, "labels"}
_SCORE_WORD = re.compile(
    r"(^|[_.])(scores?|ratings?|rewards?|rank(s|ings?)?|grades?|stars|points|(up|down)?votes|likes"
    r"|helpful(ness)?|harmless(ness)?|correct(ness)?|coherence|quality|accuracy|relevance|fluency"
    r"|honesty|truthfulness|factuality|faithfulness|safety|toxicity|satisfaction|csat|overall"
    r"|feedback|thumbs?|preferences?|preferred|winner|best|chosen|approved|accepted|passed|success)"
    r"(?!_(answer|option|choice|letter|solution)s?$)(\d|$|[_.])"  # correct_answer is no score
)

_ANSWER_ROLES = "messages chosen rejected chosen_reward rejected_reward reward components sentences"
ABOUT_ANSWERS = [*(name for role in _ANSWER_ROLES.split() for name in NAMES[role]), "label"]
ABOUT_ANSWERS += [*RANKS, *MORE_REWARDS, *NAMES["corrected"]]
"""Columns that describe the old answer, and so are not copied to the row of a new one."""

IMAGE_ROLES = ("image", "images", "image_id")

_FLAGGED = (
    "prompt",
    "completion",
    "reward",
    "chosen",
    "rejected",
    "corrected",
    "image",
    "text",
    *CONTEXT_NAMES,
)
_OPTIONAL = ("reward", "corrected", "image", *CONTEXT_NAMES)


@lru_cache(maxsize=4096)  # asked again for every row
def plain(name: str) -> str:
    """A name without the differences of case, spaces and hyphens."""
    return re.sub(r"[\s_-]+", "_", name.strip().strip("\ufeff").lower())


def looks_like_scores(name: str) -> bool:
    words = plain(re.sub("(?<=[a-z])(?=[A-Z])", "_", name))
    return bool(_SCORE_WORD.search(words)) or words in _SCORE_NAMES


def all_columns(sample: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in sample for name in row.values))


def values_of(sample: Iterable[Row], column: str | None) -> list[Any]:
    """The column's values that are not empty."""
    found = (row.values.get(column) for row in sample if column is not None)
    return [value for value in found if not is_unscored(value)]


def sparse_roles(settings: ReadSettings) -> list[str]:
    """Roles that few rows may have, so that their usual names count wherever they first appear."""
    roles = []
    if plain(settings.reward_column or "reward") == "reward":  # Sentences are on its scale.
        roles.append("sentences")
    if not settings.corrected_column:
        roles.append("corrected")
    if settings.image_column != "none":
        roles += ["image_id"] if settings.image_column else IMAGE_ROLES
    return roles


def known_names(settings: ReadSettings) -> frozenset[str]:
    """Every name by which a header can be recognised."""
    given = map(plain, given_columns(settings).values())
    return frozenset(name for names in NAMES.values() for name in names).union(given)


def flagged_columns(row: Row, settings: ReadSettings) -> dict[str, str]:
    """The columns that the user named, by role."""
    columns = {}
    for role, name in given_columns(settings).items():
        found = [name] if name in row.values else named(row.values, [plain(name)])
        if not found:
            close = difflib.get_close_matches(name, row.values, n=1)
            raise UserError(
                f"{row.where}: there is no column {name!r} for {flag(role + '_column')}. "
                + (f"Did you mean {close[0]!r}?" if close else listing(row))
            )
        columns[role] = found[0]
    return columns


def named(columns: Iterable[str], names: Iterable[str]) -> list[str]:
    """Those of `columns` that have one of `names`, in the order of `names`."""
    rank = {name: position for position, name in enumerate(names)}
    found = [column for column in columns if plain(column) in rank]
    return sorted(found, key=lambda column: (rank[plain(column)], column not in rank))


def listing(row: Row) -> str:
    names = ", ".join(map(quote, list(row.values)[:30]))
    return f"The columns are {names}." if names else "The row is empty."


def given_columns(settings: ReadSettings) -> dict[str, str]:
    """The names that the user gave, by role."""
    names = {role: getattr(settings, f"{role}_column") for role in _FLAGGED}
    return {
        role: name
        for role, name in names.items()
        if name is not None and (name != "none" or role not in _OPTIONAL)
    }
