"""The PyTorch formats, with one module for each network.

Importing a generator's module registers its formats. Discriminators, VGG and LPIPS have their own
loading functions, so their formats are not registered.
"""

from jaxsr.weights.formats import edsr, nafnet, rcan, rrdbnet, srcnn, srvggnet, vdsr

__all__ = ["edsr", "nafnet", "rcan", "rrdbnet", "srcnn", "srvggnet", "vdsr"]
