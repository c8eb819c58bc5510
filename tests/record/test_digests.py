import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from parity.compare.sketches import Tolerance, gap
from parity.record.digest.fields import FieldDigest
from parity.record.digest.summaries import summarise
from parity.record.digest.tensors import copied_together, digests


def sample(count, seed=0):
    return torch.randn(count, generator=torch.Generator().manual_seed(seed))


def test_a_digest_sees_order_sign_dtype_and_shape():
    values = sample(12)
    zeros = [torch.zeros(4), -torch.zeros(4), torch.zeros(4, dtype=torch.int32), torch.zeros(2, 2), torch.zeros(0)]
    variants = [values, values.flip(0), -values, values.view(3, 4), values.view(4, 3), values.bfloat16(), *zeros]
    assert len(set(digests(variants))) == len(variants)


def test_a_digest_ignores_memory_layout():
    matrix = sample(12).view(3, 4)
    assert len(set(digests([matrix, matrix.t().contiguous().t(), matrix.to_sparse(), torch.nn.Parameter(matrix)]))) == 1


@given(st.integers(1, 20_000), st.data())
def test_any_one_bit_changes_the_digest(count, data):
    values = sample(count)
    changed = values.clone()
    changed.view(torch.int32)[data.draw(st.integers(0, count - 1))] ^= 1 << data.draw(st.integers(0, 30))
    assert len(set(digests([values, changed]))) == 2


@pytest.mark.parametrize("count", [16, 4096, 3 * 4096, 100_003])
def test_a_sketch_measures_distance(count):
    values, noise = sample(count), sample(count, 1) * 1e-3
    moved = [-values, values.flip(0), values.roll(4096 if count > 4096 else 1)]
    mine, near, *others = (sketch for _, sketch in summarise([values, values + noise, *moved]))
    assert 0.1 < gap(mine, near) / noise.norm() < 4
    assert Tolerance(rtol=1e-2).allows(mine, near)
    assert not any(Tolerance(rtol=1e-2).allows(mine, other) for other in others)


@pytest.mark.parametrize("count", [0, 5, 4096, 4099, 128 * 4096, 300 * 4096 + 7])
def test_reading_in_pieces_changes_neither_digest_nor_sketch(count):
    values = sample(count)
    (digest, sketch), (_, at_once) = summarise([values, values.double()])
    assert digest == digests([values])[0]
    assert sketch == pytest.approx(at_once, abs=1e-4 * at_once[0])


def test_summarising_leaves_no_mark():
    state, values = torch.get_rng_state(), sample(5000)
    with torch.autocast("cpu"):
        assert summarise([values]) == summarise([sample(5000)])
    assert torch.equal(state, torch.get_rng_state())


def test_the_gpu_path_reads_the_same_bytes():
    tensors = [sample(5), torch.arange(3), torch.tensor(True), sample(7).half(), torch.zeros(0)]
    assert [bytes(memory) for memory in copied_together(tensors)] == [tensor.numpy().tobytes() for tensor in tensors]


def test_the_digests_of_format_1_never_change():
    """Stored baselines hold these, and a digest cannot be migrated."""
    values = torch.arange(5000, dtype=torch.float32).view(50, 100) / 8 - 100
    tokens = torch.tensor([[7, 3, 0], [7, 3, 9]])
    assert list(map(hex, digests([values, values.bfloat16(), tokens, torch.tensor(True)]))) == [
        "0x88021dd98ed9f81",
        "0x78c13d4398841437",
        "0xe08f9ae60504599d",
        "0xb196284fcf589fcd",
    ]
    assert [hex(FieldDigest("", tensor).digest) for tensor in (values, tokens)] == [
        "0xeeff051c6104bce8",
        "0x43260843b4e8c6aa",
    ]
    assert summarise([values])[0][1] == pytest.approx([19708.09, -13298.21, -12918.23, 1131.69], rel=1e-5)
