"""A fake of Habana's bridge. It drives no card: it notes its calls in `torch.calls`.

Its names, signatures and results are those of HabanaAI/gaudi-pytorch-bridge, at commit f186e3d0, under
python_packages/habana_frameworks/torch. The memory calls and weight sharing follow commit f90046f4, and
the rule of lazy mode follows habana_lazy/hpu_lazy_tensors.cpp in release 1.19.
"""
