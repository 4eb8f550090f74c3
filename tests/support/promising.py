"""The CPU's kernels behind a GPU's manners, so that the engine's running ahead can be tested at the CPU's speed."""

from dataclasses import replace

from specserve_kernels.batch import HostBatch
from specserve_kernels.cpu.backend import CpuBackend
from specserve_kernels.cpu.library import instruction_set, library_path
from specserve_kernels.sampling import Sampled, is_promise


class PromisingBackend(CpuBackend):
    is_async = True

    def __init__(self):
        super().__init__(1, library_path(instruction_set(None)))
        self._chosen, self._waited_for = [], 0
        self.events = []  # "launch" for each sampling, "wait" for each wait

    def _kept(self, tokens):
        return [self._chosen[-1 - token] if is_promise(token) else token for token in tokens]

    def resolve(self, tokens):
        assert all(-token <= self._waited_for for token in tokens), "a promise was read before its time"
        return self._kept(tokens)

    def batch(self, *sizes):
        batch = HostBatch(*sizes)
        load = batch.load
        batch.load = lambda spans: load([replace(span, tokens=self._kept(span.tokens)) for span in spans])
        return batch

    def start_sampling(self, logits, vocab, draws):
        draws = [
            draw._replace(committed=self._kept(draw.committed), drafted=self._kept(draw.drafted)) for draw in draws
        ]
        first, choices = len(self._chosen), self.sample(logits, vocab, draws)
        self._chosen += [choice.token for choice in choices]
        self.events.append("launch")

        def wait():
            self.events.append("wait")
            self._waited_for = max(self._waited_for, (first + len(choices)) * bool(choices))
            return choices

        return Sampled([-1 - place for place in range(first, len(self._chosen))], wait)

    def start_scoring(self, logits, vocab, questions):
        kept = [question._replace(token=self._kept([question.token])[0]) for question in questions]
        return super().start_scoring(logits, vocab, kept)
