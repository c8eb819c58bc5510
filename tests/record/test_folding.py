"""The scheme for accelerators, run on CPU tensors."""

import math
from pathlib import Path

import forked
import pytest
import torch
from conftest import compare, outcome
from hypothesis import assume, given
from hypothesis import strategies as st

from parity.compare.sketches import relative
from parity.record.digest import sketches, summaries
from parity.record.digest import tensors as reading
from parity.record.digest.sketches import WIDTH, row_measures

TYPES = [torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.uint8, torch.bool, torch.complex64]
SIZES = st.sampled_from([1, 2, 63, WIDTH - 1, WIDTH, WIDTH + 1, 3 * WIDTH, 5 * WIDTH + 7])


@pytest.fixture(autouse=True)
def _small_batches(monkeypatch):
    monkeypatch.setattr(summaries, "ROWS_AT_ONCE", 4)


def sample(count, dtype=torch.float32):
    return (torch.randn(count, generator=torch.Generator().manual_seed(count)) * 50 + 20).to(dtype)


def digests(*tensors):
    return [digest for digest, _ in summaries.folded(tensors)()]


@given(SIZES, st.sampled_from(TYPES), st.data())
def test_any_flipped_bit_shows(count, dtype, data):
    values, changed = sample(count, dtype), sample(count, dtype)
    memory = changed.view(torch.uint8)
    memory[data.draw(st.integers(0, len(memory) - 1))] ^= (
        1 if dtype == torch.bool else 1 << data.draw(st.integers(0, 7))
    )
    assert len(set(digests(values, changed))) == 2


@given(SIZES, st.sampled_from(TYPES[:4]), st.data())
def test_swaps_and_changed_signs_show(count, dtype, data):
    values = sample(count, dtype)
    places = data.draw(st.lists(st.integers(0, count - 1), min_size=1, max_size=8, unique=True))
    swapped, negated = values.clone(), values.clone()
    swapped[places] = values[data.draw(st.permutations(places))]
    negated[places] *= -1
    for other in (swapped, negated):
        assert len(set(digests(values, other))) == (1 if torch.equal(values, other) else 2)


@given(st.integers(1, 3), st.integers(1, WIDTH - 1))
def test_what_plain_sums_miss_shows(row, column):
    matrix, eye = torch.ones(4, WIDTH), torch.eye(4, WIDTH)
    rectangle = matrix.clone()
    rectangle[[0, 0, row, row], [0, column, 0, column]] = -1
    variants = [matrix, -matrix, rectangle, eye, eye.flip(0), eye.roll(column, 1), matrix.view(WIDTH, 4), matrix * 0]
    assert len(set(digests(*variants, matrix * -0.0, (matrix * 0).int()))) == 10


@given(st.lists(st.tuples(SIZES, st.sampled_from(TYPES)), min_size=1, max_size=5))
def test_a_summary_does_not_depend_on_its_neighbours_and_has_the_hosts_sketch(kinds):
    tensors = [sample(*kind) for kind in kinds] + [torch.ones(0), torch.tensor(2.0)]
    together = summaries.folded(tensors)()
    assert [digest for digest, _ in together] == [digests(tensor)[0] for tensor in tensors]
    for (_, mine), (_, theirs) in zip(together, summaries.hashed(tensors, False), strict=True):
        assert mine == theirs or relative(mine, theirs) < 1e-5


@pytest.mark.parametrize("width", [1, 48, 3 * WIDTH + 5])
def test_sparse_rows_give_the_dense_digest_in_both_schemes(monkeypatch, width):
    monkeypatch.setattr(summaries, "_PIECE", 2 * WIDTH)
    count = 40_000 // width + 2
    rows = torch.tensor([[count - 1, 0, 1, 0, count // 2, 0]])
    sparse = torch.sparse_coo_tensor(rows, sample(6 * width).view(6, width), (count, width), check_invariants=True)
    for summarise in (lambda tensors: summaries.hashed(tensors, True), lambda tensors: summaries.folded(tensors)()):
        assert summarise([sparse]) == summarise([sparse.to_dense()])


@given(st.lists(st.sampled_from([1, 3, 70, 130]), min_size=2, max_size=4), st.data())
def test_a_tensor_in_any_memory_order_or_half_precision_is_read_piece_by_piece(shape, data):
    assume(math.prod(shape) <= 1 << 17)
    tensor = sample(math.prod(shape), torch.bfloat16).view(shape).permute(data.draw(st.permutations(range(len(shape)))))
    whole = tensor.contiguous().float()
    assert summaries.folded([tensor], change=reading.widened)() == summaries.folded([whole])()
    assert row_measures(tensor)() == row_measures(whole)()


def test_a_long_row_has_the_same_measures_in_parts():
    row = sample(9 * WIDTH + 5)[None]
    whole, parts = (sketches._row_block(row, 0, 1, row.numel(), at_once) for at_once in (1 << 20, 2 * WIDTH))
    assert torch.allclose(whole, parts, rtol=1e-4)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("zero-in-place", ("identical",)),
        ("other-seed", ("diverged", "initial-weights", 1)),
        ("halved-gradient", ("diverged", "gradient", 1)),
        ("no-clipping", ("diverged", "clipping", 1)),
        ("nesterov", ("diverged", "optimizer", 1)),
        ("clamps-weights", None),
        ("flips-a-bit", None),
    ],
)
def test_both_schemes_find_the_same(traces, change, expected):
    plain, folded = (
        [traces("images_torch.py", *each, scheme=s) for each in ((), [change])] for s in ("xxh3", "folded")
    )
    assert [trace.scheme for trace in plain + folded] == ["xxh3", "xxh3", "folded", "folded"]
    assert outcome(compare(*folded)) == outcome(compare(*plain)) == (expected or outcome(compare(*plain)))
    assert expected or compare(*folded).verdict == "diverged"


def test_traces_of_two_schemes_are_compared_by_their_sketches(traces):
    plain = traces("images_torch.py", scheme="xxh3")
    result = compare(plain, traces("images_torch.py", scheme="folded"))
    assert (result.verdict, "two schemes" in " ".join(result.notes)) == ("close", True)
    assert outcome(compare(plain, traces("images_torch.py", "nesterov", scheme="folded")))[:2] == (
        "diverged",
        "optimizer",
    )


WIDE = """
import sys, torch
torch.manual_seed(0)
maker, judge = torch.nn.Linear(4, 2048), torch.nn.Linear(2048, 1)
optimizer = torch.optim.SGD(judge.parameters(), 0.1)
if "more" in sys.argv:
    maker.register_forward_hook(lambda module, args, output: output * 2)
for step in range(2):
    judge(maker(torch.ones(3, 4)).detach()).sum().backward()
    optimizer.step()
"""


def test_a_wide_output_that_is_fed_on_is_not_taken_for_data(tmp_path):
    Path("wide.py").write_text(WIDE)
    a, b = (forked.record([str(tmp_path / "wide.py"), w], tmp_path / w, scheme="folded") for w in ("same", "more"))
    assert outcome(compare(a, b)) == ("diverged", "forward", 1)
