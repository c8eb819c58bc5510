"""A warning about augmentation that is not as random as it looks."""

from parity.compare.evidence import Evidence, Who
from parity.compare.runs import Run
from parity.compare.stages.randomness import RepeatedNoise, noise_of, repeats
from parity.compare.warnings.watch import Watch


class SameNoise(Evidence):
    cause = "repeated-noise"
    noise: RepeatedNoise

    def sentence(self, a: Who, b: Who) -> str:
        return repeats(self.noise)


class SameNoiseWatch(Watch):
    def at_end(self, run: Run) -> Evidence | None:
        noise = noise_of(run, across_ranks=True)
        return SameNoise(noise, side=run.who, subject=noise.first.generator, update=1) if noise else None
