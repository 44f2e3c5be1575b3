import gc

import pytest

from graphfence.garbage import collector_paused


def test_only_the_outermost_pause_turns_the_collector_on_again_even_after_an_error():
    with pytest.raises(KeyError), collector_paused():
        with collector_paused():
            assert not gc.isenabled()
        assert not gc.isenabled()
        raise KeyError
    assert gc.isenabled()
