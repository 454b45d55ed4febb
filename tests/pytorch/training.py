"""Small models for both audits, and all of the state that an audit must leave alone."""

import random
from collections.abc import Mapping

import numpy as np
import torch
import transformers
from torch import nn

BATCH = {"x": torch.linspace(-1, 1, 24).reshape(6, 4), "y": torch.arange(6) % 3}
IDS = torch.tensor([[1, 4, 3, 5], [1, 6, 7, 8]])


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 3))


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=9, **sizes))


def _plain(value):
    if isinstance(value, torch.Tensor):
        return type(value), value.device, value.tolist()
    if isinstance(value, nn.Module):
        modes = [(part.training, len(part._forward_pre_hooks)) for part in value.modules()]
        return _plain(
            [list(value.parameters()), list(value.buffers()), [w.grad for w in value.parameters()], modes]
        )
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return _plain(value.state_dict()) if hasattr(value, "state_dict") else value


def state_of(*objects):
    generators = (
        torch.get_rng_state(),
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
    )
    return _plain([*objects, *generators])
