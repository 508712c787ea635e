import inspect

from gradleak.trace.allocations import allocating_line
from gradleak.trace.lines import Line


def test_a_line_that_only_waits_for_the_run_is_never_certain():
    caller = inspect.currentframe()

    def survivors(offset):
        yield [Line(__file__, caller.f_lineno + offset)], 1000

    assert not allocating_line(survivors(0), rate=1000).is_certain
    assert allocating_line(survivors(-1), rate=1000).is_certain
