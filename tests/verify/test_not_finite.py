"""The operator at which a side's first NaN or infinity begins."""

import re

import forked
import pytest
from conftest import script, slow

from parity.report import terminal
from parity.verify.rules import ReplayOptions, Rules, StartOptions

EQUIVALENT = Rules(replay=ReplayOptions(equivalent=True))
ROOT = r"infinity that reaches the weights of B begins at `div` \(\S*py:37\), in the backward of that line's `sqrt`"
OVERFLOW = (
    r"the loss of B begins at `exp` \(\S*py:39\).* float32 \[6, 5, 6\], from 100 to 100. .*NaN at `div` \(\S*py:40"
)


def said(a, b, folder, rules=None, ranks=None):
    sides = script("models/unstable.py", *a.split()), script("models/unstable.py", *b.split())
    return " ".join(terminal.render(forked.diff(*sides, folder, rules or Rules(), (ranks, ranks))).split())


@pytest.mark.parametrize(
    ("fault", "says"),
    [
        ("root", ROOT + ".* with 180 zeros"),
        ("overflow", OVERFLOW),
        ("empty-row", r"NaN that reaches the loss of B begins at `softmax` \(\S*py:34\).* 90 -infs"),
        slow("own-backward", r"begins at `div` \(\S*py:22\), in the backward pass"),
        slow("data", r"first seen going into `mul` \(\S*py:52\).* other is nan"),
        slow("normalised", r"the weights of B begins at `div` \(\S*py:55\)"),
    ],
)
def test_it_is_found_behind_masks_that_are_sound(fault, says, tmp_path):
    text = said("", fault, tmp_path)
    assert re.search(f"In update 3, .*{says}", text), text


@pytest.mark.parametrize(("fault", "says"), [("overflow", OVERFLOW), slow("root", ROOT)])
def test_under_equivalent(fault, says, tmp_path):
    text = said("", fault, tmp_path, EQUIVALENT)
    assert re.search(says, text), text


@pytest.mark.slow
def test_the_rank_that_makes_it_is_named(tmp_path):
    text = said("", "root", tmp_path, ranks=2)
    assert re.search(f"on rank 1, the {ROOT}", text), text


def test_where_both_sides_get_there(tmp_path):
    text = said("root", "root", tmp_path)
    assert text.startswith("INCONCLUSIVE") and re.search(ROOT, text), text


@pytest.mark.slow
def test_no_reruns_turns_it_off(tmp_path):
    text = said("", "root", tmp_path, Rules(starts=StartOptions(no_reruns=True)))
    assert text.startswith("DIVERGED") and "begins at" not in text, text
