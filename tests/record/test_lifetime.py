import pytest


@pytest.mark.parametrize("words", [(), ("copied",)])
def test_ddp_may_be_freed_after_its_group(traces, words):
    ends = [list(part)[-1] for part in traces("teardown.py", *words, ranks=2).ranks.values()]
    assert [(end.updates, end.ending) for end in ends] == [(1, "finished")] * 2
