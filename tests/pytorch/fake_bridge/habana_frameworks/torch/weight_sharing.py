"""What lazy mode does to parameters. The real wrapper also forwards to a parameter's copy on the card."""

from dataclasses import dataclass

import torch
from torch.nn import Module, Parameter


class HabanaParameterWrapper(Parameter):
    pass


@dataclass
class DevicePlacementChanger:
    module: Module
    param: torch.Tensor


def enable_weight_sharing():
    stock_to, stock_getattr = Module.to, Module.__getattr__

    def to(self, *args, **kwargs):
        for param in self.parameters():  # of any class, and whatever the target is
            param.__class__ = HabanaParameterWrapper
        stock_to(self, *args, **kwargs)
        for module in self.modules():
            for param in module.parameters(recurse=False):
                param.change_device_placement = DevicePlacementChanger(module, param)
        return self

    def read(self, name):
        if type(found := stock_getattr(self, name)) is Parameter:
            found.__class__ = HabanaParameterWrapper
        return found

    Module.to, Module.__getattr__ = to, read
