"""The NVIDIA back end: kernels as PTX, and a host that launches them."""
