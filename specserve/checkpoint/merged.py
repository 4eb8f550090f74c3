"""A base model's tensors with a LoRA adapter merged in. Each is merged when it is read, and nothing is written."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from specserve.checkpoint.digests import ChangedFileError, WeightDigests
from specserve.checkpoint.peft import LoraUpdate, PeftAdapter, bare_name
from specserve.checkpoint.tensors import TensorReader
from specserve.errors import CheckpointError

logger = logging.getLogger(__name__)

_ROWS_AT_ONCE = 512  # so that no FP32 copy of a whole matrix is made


class MergedTensors(TensorReader):
    def __init__(
        self,
        base: TensorReader,
        adapter: PeftAdapter,
        tied: tuple[str, str] | None = None,
        foreign: Sequence[str] = (),
    ) -> None:
        """`tied` names the embedding and the head, if they are one matrix. An adapter may change them apart.

        What it changes of the `foreign` modules, such as an image encoder, is dropped unless the files name it alike.
        """
        self.folder, self._base, self._adapter, self._digests = base.folder, base, adapter, None
        self._sources = {name: name for name in base}
        self._changes = {f"{module}.weight": update for module, update in adapter.updates.items()}
        changed = {*self._changes, *adapter.replacements}
        self.unties_head = any(bare_name(name) in changed for name in tied or ())
        if tied and self.unties_head:
            stored = tied[1] if tied[1] in base and tied[0] not in base else tied[0]
            self._sources = dict.fromkeys(tied, stored) | self._sources
        self._files = {name: base.file_of(source) for name, source in self._sources.items()}
        self.unread = set(self._files)

        names = {bare_name(name): name for name in self._sources}
        for name in sorted(changed):
            if name in names:
                self._check_shape(names[name])
            elif not name.startswith(tuple(map(bare_name, foreign))):
                raise CheckpointError(f"{adapter.folder} changes {name}, which its base model {base.folder} lacks")
        if dropped := sorted(changed - names.keys()):
            logger.warning("%d tensors outside the text model are not merged, such as %s", len(dropped), dropped[0])

    @property
    def files(self) -> list[Path]:
        return [*self._base.files, *self._adapter.files]

    def digests(self) -> WeightDigests:
        of_base = self._base.digests()
        return replace(of_base, files=[*of_base.files, self._adapter.digest])

    def dtype(self, name: str) -> torch.dtype:
        return self._base.dtype(self._sources.get(name, name))

    def nbytes(self, name: str) -> int:
        return self._base.nbytes(self._sources.get(name, name))

    def close(self) -> None:
        self._base.close()

    def _mapped(self, name: str) -> torch.Tensor:
        stored = self._base.view(self._sources.get(name, name))
        tensor, update = self._adapter.replacements.get(bare_name(name), stored), self._changes.get(bare_name(name))
        return _merged(tensor, update, stored.dtype) if update else tensor.to(stored.dtype)

    def _check_shape(self, name: str) -> None:
        expected = self._base.shape(self._sources[name])
        for change in (self._changes.get(bare_name(name)), self._adapter.replacements.get(bare_name(name))):
            if change is not None and tuple(change.shape) != expected:
                raise CheckpointError(
                    f"{name} has the shape {list(change.shape)} in {self._adapter.folder} and {list(expected)} in its "
                    f"base model {self.folder}; the adapter is for another model, or its vocabulary was resized"
                )


def base_digests(expected: WeightDigests, adapter: PeftAdapter) -> WeightDigests:
    """From the `digests` of merged tensors, those of the base model. Raises if the adapter has changed since."""
    *of_base, of_adapter = expected.files
    if of_adapter != adapter.digest:
        raise ChangedFileError(adapter.folder)
    return replace(expected, files=of_base)


def _merged(weight: torch.Tensor, update: LoraUpdate, dtype: torch.dtype) -> torch.Tensor:
    merged, down = torch.empty(weight.shape, dtype=dtype), update.down.float()
    for first in range(0, len(weight), _ROWS_AT_ONCE):
        rows = slice(first, first + _ROWS_AT_ONCE)
        merged[rows] = torch.addmm(weight[rows].float(), update.up[rows].float(), down, alpha=update.scale)
    return merged
