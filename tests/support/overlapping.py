"""The CPU's kernels behind a GPU's manners, so that overlap scheduling can be tested at the CPU's speed."""

from specserve_kernels.cpu.backend import CpuBackend


class OverlappingBackend(CpuBackend):
    """It also checks the bounds by which a GPU would size its launches."""

    is_async = True

    def __init__(self):
        super().__init__(1)
        self.events = []  # "upload", "download" and "wait"

    def index_over(self, words):
        index = super().index_over(words)
        index.bound = len(index.values)
        index.expect = lambda bound: setattr(index, "bound", bound)
        return index

    def capture(self, step, rows=None):
        replay = super().capture(step, rows)

        def checked():
            replay()
            assert rows is None or len(rows) <= rows.bound <= len(rows.values)

        return checked

    def upload(self, words, into=None):
        self.events.append("upload")
        return super().upload(words, into)

    def scatter(self, memory, addresses, values):
        self.events.append("upload")
        super().scatter(memory, addresses, values)
        assert (memory.numpy()[addresses] == values).all(), "one word was given two values"

    def download(self, parts):
        self.events.append("download")
        wait = super().download(parts)
        return lambda: (self.events.append("wait"), wait())[1]
