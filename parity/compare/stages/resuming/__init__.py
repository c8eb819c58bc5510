"""What a resumed run has not restored. None of these checks depends on another's outcome."""

from parity.compare.pairing.pair import Pair


def joined(pair: Pair) -> bool:
    return bool(pair.context.join and pair.context.join.exact)


def at_the_join(pair: Pair) -> bool:
    return joined(pair) and pair.a.updates == pair.context.joined + 1
