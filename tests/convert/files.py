import json
import os
import shutil

import torch
from safetensors.torch import load_file, save_file


def tensors_in(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def assert_same_bits(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(found[name].view(torch.uint8), tensor.contiguous().view(torch.uint8)), name


def companions(model, target, **changes):
    shutil.copytree(model, target, ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((target / "config.json").read_text())
    (target / "config.json").write_text(json.dumps(config | changes))
    return target


def edited(model, target, changes, **config):
    """A copy of the model. A tensor that is changed to None is left out."""
    tensors = {name: tensor for name, tensor in (tensors_in(model) | changes).items() if tensor is not None}
    save_file(tensors, companions(model, target, **config) / "model.safetensors")
    return target


def cut_off(path):
    os.truncate(path, path.stat().st_size - 100)


class MakesFolder:
    """Unpickling this in the ordinary way leaves a trace."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)
