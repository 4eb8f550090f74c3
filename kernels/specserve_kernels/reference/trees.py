"""Draft trees in plain Python, one node at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np

from specserve_kernels import records
from specserve_kernels.persistent_batch import PersistentBatch
from specserve_kernels.step_ops import Lookup


class DraftTree:
    """One entry's tree, in the tables of the persistent batch."""

    def __init__(self, state: PersistentBatch, number: int) -> None:
        self.entry: Any = state.entries.on_host[number]
        self.tree: Any = state.trees.on_host[number]
        self._nodes: Any = state.nodes.on_host[number]
        self._request: Any = state.requests.on_host[self.entry["request"]]
        self._tokens: list[int] = state.tokens[self.entry["request"]].tolist()
        self._state = state

    @property
    def nodes(self) -> Any:
        return self._nodes[: self.tree["num_nodes"]]

    def children(self, parent: int) -> list[int]:
        return [int(child) for child in np.flatnonzero((self.nodes["parent"] == parent) & (self.nodes["share"] > 0))]

    def start(self) -> None:
        entry, root = self.entry, self._request["num_computed"]
        room = entry["capacity"] - 1 - root
        max_depth = max(0, min(entry["max_depth"], entry["limit"] - 1 - root, room))
        max_branch_nodes = max(0, min(entry["max_branch_nodes"], room - max_depth))
        for name, value in zip(records.TREE.names or (), (1, root, max_depth, max_branch_nodes, 0, 0, 0), strict=True):
            self.tree[name] = value
        self._nodes[0] = (self._tokens[root], -1, 0, 0, 0, 1, 1, 1, 0, -1, 0, -1, 0)

        offers = self._state.offers.on_host[entry["first_offer"] : entry["first_offer"] + entry["num_offers"]]
        for offer in offers:
            parent = 0 if offer["parent"] < 0 else offers[offer["parent"]]["node"]
            if parent < 0 or 2 * self.tree["num_nodes"] >= len(self._nodes):  # half is kept for the other drafters
                offer["node"] = -1
            elif offer["position"] <= root:
                offer["node"] = 0 if offer["token"] == self._tokens[offer["position"]] else -1
            else:
                offer["node"] = self.add(
                    parent, offer["token"], offer["confidence"], offer["drafter"], 0, offer["odds"]
                )
        self.update_chances()

    def add(self, parent: int, token: int, confidence: float, drafter: int, rank: int, odds: float) -> int:
        """Returns the node that has this token, or -1. Two drafters that guess the same token share one node."""
        nodes, number, depth = self._nodes, int(self.tree["num_nodes"]), self._nodes[parent]["depth"] + 1
        if number == len(nodes) or depth > self.tree["max_depth"] or token in self._request["end_tokens"]:
            return -1
        twin = next((child for child in self.children(parent) if nodes[child]["token"] == token), None)
        if twin and nodes[twin]["drafter"] == drafter:
            return twin
        others = [nodes[child] for child in self.children(parent) if child != twin]
        relation = records.DISPUTED if any(other["drafter"] != drafter for other in others) else records.ALONE
        is_surest = twin is None or confidence > nodes[twin]["share"]
        if twin:  # two drafters rarely agree on a wrong token
            relation, confidence = records.AGREED, 1 - (1 - confidence) * (1 - nodes[twin]["share"])

        confidence = min(max(confidence, 1 - records.SUREST), records.SUREST)
        cell = drafter * records.CELLS_PER_DRAFTER + rank * records.CELLS_PER_RANK
        cell += relation * records.CONFIDENCE_BANDS + int(confidence * records.CONFIDENCE_BANDS)
        # A runner-up does well where the first choice does badly, so the request's correction is not for it.
        odds = confidence / (1 - confidence) * float(self._state.calibration[cell]) * (1 if rank else odds)
        estimate = odds / (1 + odds)
        unclaimed = 1 - sum(other["share"] for other in others if other["drafter"] == drafter)
        share = max(min(estimate, unclaimed), records.LEAST_SHARE)

        nodes[number] = (token, parent, depth, drafter, cell, estimate, 0 if twin else share, 0, 0, -1, 0, -1, 0)
        self.tree["num_nodes"] += 1
        live = nodes[twin or number]
        if share > live["share"]:
            live["share"], live["drafter"] = share, drafter if is_surest else live["drafter"]
        for other in others:
            other["share"] = min(other["share"], max(1 - live["share"], records.LEAST_SHARE))
        nodes[parent]["rival"] = max(child["share"] for child in (live, *others))
        return twin or number

    def update_chances(self) -> None:
        for node in self.nodes[1:]:
            node["chance"] = node["share"] * self.nodes[node["parent"]]["chance"]

    def propose_lookup(self, lookup: Lookup, num_ranks: int) -> None:
        tokens, after = self._tokens[: self.tree["root"] + 1], 0
        for rank in range(min(2, num_ranks) if self.tree["max_depth"] else 0):
            matches = [(_common_ending(tokens, end, lookup.longest), end) for end in range(after + 1, len(tokens))]
            length, after = max(matches, default=(0, 0))
            if length < lookup.shortest:
                break
            node, chance, copied = 0, 1.0, 0
            while node >= 0 and chance >= self.entry["least_chance"]:
                token = tokens[after + copied % (len(tokens) - after)]  # a copy that reaches the end repeats a cycle
                confidence = float(lookup.confidences[min(length + copied, len(lookup.confidences) - 1)])
                node = self.add(node, token, confidence, lookup.drafter, rank, self.entry["lookup_odds"])
                chance, copied = chance * self._nodes[max(node, 0)]["share"], copied + 1
        self.update_chances()

    def gain(self, number: int) -> float:
        """The tokens that a guess after this node is expected to add, beyond its price or the guess that is there."""
        node = self.nodes[number]
        hurdle = max(self.entry["least_chance"], node["chance"] * node["rival"])
        return float(np.maximum(node["chance"] * self.entry["outlook"] - hurdle, 0).mean())

    def choose(
        self, candidates: list[int], value: Callable[[int], float], least: float, most: int, is_target: bool
    ) -> list[int]:
        """Takes the best candidates one by one, and gives each a slot. For the target, a node's children follow it."""
        tree, nodes, chosen = self.tree, self.nodes, list[int]()
        tip, branch_nodes = (0, 0) if is_target else (tree["drafter_tip"], tree["drafter_branch_nodes"])
        nodes["order"] = -1
        while len(chosen) < most:
            has_room = branch_nodes < tree["max_branch_nodes"]
            possible = sorted(node for node in candidates if has_room or nodes[node]["parent"] == tip)
            best = max(possible, key=value, default=None)
            if best is None or value(best) < least:
                break
            if nodes[best]["parent"] == tip:
                tip, nodes[best]["slot"] = best, nodes[best]["depth"]
            else:
                branch_nodes += 1
                nodes[best]["slot"] = tree["max_depth"] + branch_nodes
            nodes[best]["order"] = len(chosen)
            chosen.append(best)
            candidates.remove(best)
            candidates += self.children(best) if is_target else []
        if not is_target:
            tree["drafter_tip"], tree["drafter_branch_nodes"] = tip, branch_nodes
        return chosen


def _common_ending(tokens: list[int], end: int, longest: int) -> int:
    """How many of the last tokens are also those before `end`."""
    length = 0
    while length < min(end, longest) and tokens[end - 1 - length] == tokens[-1 - length]:
        length += 1
    return length
