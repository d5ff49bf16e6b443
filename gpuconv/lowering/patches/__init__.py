"""Kernels that multiply a patch of the input on tensor cores: patch.cu, bundle.cu and gather.cu.

Each is described as in `kernel`. `launch` lists the `strips` and takes the `fit` of least estimate.
"""
