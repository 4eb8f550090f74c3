"""What a step has produced, as it comes back from the device."""

from dataclasses import dataclass

from specserve_kernels.records import Records
from specserve_kernels.sampling import TokenScore


@dataclass(frozen=True)
class RunnerOutput:
    results: Records  # RESULT, for each entry
    sampled: Records  # SAMPLED, as [entries, depth]: the tokens of the accepted path, and then one more
    scores: Records  # SCORE, for each output; empty unless a request wants logprobs
    trees: Records  # TREE, for each entry that has drafted
    nodes: Records  # NODE, as [those entries, nodes]

    def token_lists(self) -> list[list[int]]:
        counts = self.results["num_sampled"].tolist()
        most = max(counts)
        tokens: list[list[int]] = self.sampled["token"][:, :most].tolist()
        if min(counts) == most:
            return tokens
        return [row[:count] for row, count in zip(tokens, counts, strict=True)]

    def sampled_scores(self, entry: int, num_top: int) -> list[TokenScore]:
        return _token_scores(self.scores[self.sampled["output"][entry, : self.results["num_sampled"][entry]]], num_top)

    def prompt_scores(self, entry: int, count: int, num_top: int) -> list[TokenScore]:
        first = self.results["first_output"][entry]
        return _token_scores(self.scores[first : first + count], num_top)


def _token_scores(scores: Records, num_top: int) -> list[TokenScore]:
    own = zip(scores["token"].tolist(), scores["logprob"].tolist(), scores["rank"].tolist(), strict=True)
    tops = zip(scores["top_tokens"][:, :num_top].tolist(), scores["top_logprobs"][:, :num_top].tolist(), strict=True)
    return [TokenScore(*score, list(zip(*top, strict=True))) for score, top in zip(own, tops, strict=True)]
