"""A fake of Habana's bridge. It drives no card: it notes its calls in `torch.calls`.

Its names, signatures and results are those of HabanaAI/gaudi-pytorch-bridge, at commit f186e3d0, under
python_packages/habana_frameworks/torch. Those of the memory calls are from commit f90046f4.
"""
