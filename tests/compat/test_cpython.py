"""A search of the heap must not disturb the threads that run beside it."""

import gc
import weakref

import pytest

from graphfence.compat.cpython import tracked_objects


def tuple_built_during(search):
    """Holds the search's result while the tuple is half built, as another thread might."""

    def items():
        yield []
        held = search()
        yield from range(100)
        assert any(each is held_list for each in held)

    held_list = []
    return tuple(items())


def test_a_search_of_the_heap_holds_no_tuple_that_is_being_built():
    assert len(tuple_built_during(tracked_objects)) == 101


def test_cpython_s_own_search_still_does():
    with pytest.raises(SystemError):
        tuple_built_during(gc.get_objects)


def test_a_search_of_the_heap_keeps_nothing_alive_once_its_result_is_dropped():
    item = set()
    alive = weakref.ref(item)
    gc.disable()
    try:
        assert any(each is alive() for each in tracked_objects())
        del item
        assert alive() is None
    finally:
        gc.enable()
