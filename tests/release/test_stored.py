"""What the release stored gives what it gave under the release."""

import pytest
from release.stored import assert_kept, recorded
from release.uses import USES


@pytest.mark.parametrize("name", recorded("uses") | USES)
def test_a_use_gives_what_it_gave(name):
    assert_kept(USES[name](), recorded("uses")[name])
