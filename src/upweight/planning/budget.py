"""How `auto` gets enough updates out of a small data set."""

from upweight.settings.run import BudgetSettings

_ENOUGH_UPDATES = 24
"""Fewer leave a new style or format half learnt."""
_MOST_EPOCHS = 3


def online_batch_size(prompts: int) -> int:
    usual: int = BudgetSettings.model_fields["batch_size"].default
    return max(2, min(prompts // _ENOUGH_UPDATES, usual))


def epochs_for(updates_per_epoch: int) -> int:
    return max(1, min(round(_ENOUGH_UPDATES / updates_per_epoch), _MOST_EPOCHS))
