"""The kernels of the families that have more than one.

Each is a module here and a file of the same name in kernels/. `hopper` holds the parts of wgmma.cu.
"""
