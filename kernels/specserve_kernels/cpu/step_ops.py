"""Turns each step op into a native call."""

from collections.abc import Callable
from ctypes import Structure, c_void_p

from specserve_kernels.batch import Batch
from specserve_kernels.buffers import Activations, Index, Table
from specserve_kernels.cpu import abi
from specserve_kernels.cpu.library import Op
from specserve_kernels.operands import expect_logits
from specserve_kernels.persistent_batch import PersistentBatch
from specserve_kernels.step_ops import DrafterPass, Lookup, StepOps


def _mirror(struct: type[Structure], members: dict[str, object]) -> Structure:
    """Each field takes the member of its name: a number, or the address of a buffer."""
    values = []
    for name, kind, *_ in struct._fields_:
        member = members[name]
        buffer = member.data if isinstance(member, Table | Index) else member
        values.append(buffer.data_ptr() if kind is c_void_p else member)  # type: ignore[attr-defined]
    return struct(*values)


def native_state(state: PersistentBatch) -> Structure:
    return _mirror(abi.PersistentBatch, vars(state) | state.capacity._asdict())


def native_batch(batch: Batch) -> Structure:
    return _mirror(abi.Batch, vars(batch))


class CpuStepOps(StepOps):
    def __init__(self, submit: Callable[[Op], None]) -> None:
        self._submit = submit

    def start_trees(self, state: PersistentBatch) -> None:
        self._submit(Op("start_trees", native_state(state), (state,)))

    def propose_lookup(self, state: PersistentBatch, lookup: Lookup) -> None:
        confidences = lookup.confidences.data_ptr(), len(lookup.confidences)
        arguments = abi.LookupOp(native_state(state), *confidences, lookup.drafter, lookup.shortest, lookup.longest)
        self._submit(Op("propose_lookup", arguments, (state, lookup)))

    def start_drafter_pass(self, batch: Batch, kind: DrafterPass, block_size: int = 0) -> None:
        self._on_batch("start_drafter_pass", batch, abi.DrafterPassOp, kind, block_size)

    def add_guesses(self, batch: Batch, drafter: int, is_block: bool = False) -> None:
        self._on_batch("add_guesses", batch, abi.GuessesOp, drafter, is_block)

    def choose_for_drafter(self, batch: Batch) -> None:
        self._on_batch("choose_for_drafter", batch)

    def choose_for_target(self, batch: Batch) -> None:
        self._on_batch("choose_for_target", batch)

    def lay_out(self, batch: Batch) -> None:
        self._on_batch("lay_out", batch)

    def next_outputs(self, batch: Batch, outputs: Index) -> None:
        arguments = abi.NextOutputsOp(native_batch(batch), outputs.data.data_ptr(), len(outputs.values))
        self._submit(Op("next_outputs", arguments, (batch, outputs)))

    def sample(self, logits: Activations, batch: Batch, is_draft: bool = False, uses_masks: bool = True) -> None:
        self._on_logits("sample", logits, batch, is_draft, uses_masks)

    def score(self, logits: Activations, batch: Batch) -> None:
        self._on_logits("score", logits, batch)

    def accept(self, batch: Batch) -> None:
        self._on_batch("accept", batch)

    def _on_batch(self, name: str, batch: Batch, struct: type[Structure] = abi.BatchOp, *settings: int) -> None:
        self._submit(Op(name, struct(native_state(batch.state), native_batch(batch), *settings), (batch,)))

    def _on_logits(self, name: str, logits: Activations, batch: Batch, *settings: int) -> None:
        expect_logits(logits, batch.state.capacity.vocab)
        rows = abi.Activations(logits.data.data_ptr(), logits.index.data.data_ptr(), logits.width)
        arguments = abi.LogitsOp(
            native_state(batch.state), native_batch(batch), rows, logits.index.values.data_ptr(), *settings
        )
        self._submit(Op(name, arguments, (logits, batch)))
