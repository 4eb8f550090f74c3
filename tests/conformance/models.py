"""Configs, draft heads' configs and tensor lists, none of which come with weights."""

import json
import math
from types import SimpleNamespace

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from specserve.checkpoint.tensors import TensorReader
from specserve.errors import CheckpointError
from specserve.models.checkpoint import read_model_config
from specserve.models.heads.assistant import read_assistant_config
from specserve.models.heads.config import ASSISTANT, head_kind, read_head_config
from specserve.models.loader import WeightLoader
from specserve.models.naming import FINAL_NORM
from specserve.models.precision import Precision


def _read(path):
    return json.loads(path.read_bytes())


def check_config(folder):
    """What is done here is all that the product reads of a model before it downloads the weights."""
    _, shape, layout = read_model_config(folder)
    described = f"{len(shape.layers)} layers in the format {layout.names[0] if layout else shape.dtype}"
    stated = {key: value for key, value in _read(folder / "config.json").items() if key != "quantization_config"}
    if stated["model_type"] == "qwen":
        return f"{described}; transformers has no such model"
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**stated).get_text_config())
    # Stacked experts give their biases two dimensions.
    matrices = sum(one.numel() for name, one in model.named_parameters() if one.ndim > 1 and not name.endswith("bias"))
    routers = sum(router.inputs * router.outputs for layer in shape.layers for router in layer.routers.values())
    others = sum(math.prod(sizes) for layer in shape.layers for sizes in layer.tensors.values() if len(sizes) > 1)
    ours = shape.layer_parameters + shape.vocab_parameters + routers + others
    assert ours == matrices, f"its matrices have {ours} parameters, and {matrices} in transformers"
    return f"{described}, with the {matrices / 1e9:.2f} billion parameters of transformers"


def check_head(folder, root):
    """Its source.json has `taps`, and as `target` "config." and then how the name of a config's folder begins."""
    source = _read(folder / "source.json")
    target_config = min(root.rglob(f"{source['target'].removeprefix('config.')}*/config.json"))
    _, target, _ = read_model_config(target_config.parent)
    kind = head_kind(_read(folder / "config.json"))
    if kind == ASSISTANT:
        return f"{kind}, reading the KV of the layers {read_assistant_config(folder, target).kv_sources}"
    head = read_head_config(folder, kind, target)
    layers = head.aux_layers
    assert list(layers) == source["taps"], f"it reads the layers {layers}, and was trained on {source['taps']}"
    return f"{head.kind}, reading the layers {', '.join(map(str, layers))}"


class _ListedTensors(TensorReader):
    """Knows only the names in an index. Each tensor is ones of the shape that is asked for, and takes no memory."""

    def __init__(self, folder):
        self.folder, self._files = folder, _read(folder / "model.safetensors.index.json")["weight_map"]
        self.unread = set(self._files)

    def view(self, name):
        return torch.zeros(())

    def read(self, name, *shape, types=()):
        if name not in self:
            raise CheckpointError(f"{self.folder} lacks the tensor {name}")
        self.unread.discard(name)
        return torch.ones((), dtype=torch.bfloat16).expand(shape)


def _any_matrix(tensors, layer, outputs, inputs):
    """An index has neither types nor values, so a quantized matrix is found but not unpacked."""
    parts = {name for name in tensors if name.rpartition(".")[0] == layer and not name.endswith(".bias")}
    if not parts:
        raise CheckpointError(f"{tensors.folder} lacks the matrix {layer}")
    tensors.unread -= parts
    return torch.ones((), dtype=torch.bfloat16).expand(outputs, inputs)


def check_tensor_names(folder):
    (_, shape, layout), tensors = read_model_config(folder), _ListedTensors(folder)
    naming = next(naming for naming in shape.namings if f"{naming(FINAL_NORM)}.weight" in tensors)
    packed = SimpleNamespace(nbytes=0, count=1)
    backend = SimpleNamespace(
        device="cpu", is_async=False, pack=lambda *arguments, **keywords: packed, stack=lambda weights: packed
    )
    matrices = layout and SimpleNamespace(matrix=_any_matrix)
    WeightLoader(tensors, matrices, shape, backend, Precision(torch.bfloat16), naming).load(folder.name)
    return f"the loader accounts for all {len(list(tensors))} tensors"
