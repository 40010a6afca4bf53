"""What the release stored gives what it gave under the release."""

import pytest
from release.runs import RUNS
from release.stored import assert_kept, recorded
from release.uses import USES


@pytest.mark.parametrize("name", recorded("uses") | USES)
def test_a_use_gives_what_it_gave(name, monkeypatch):
    if name == "train_further-adapter":  # The earlier run's training prompts are no longer tested.
        monkeypatch.setitem(RUNS, "dpo", RUNS["dpo"] | {"data_version": 1})
    assert_kept(USES[name](), recorded("uses")[name])
