"""OpenCL sources, installed as `nexamux.opencl_kernels`."""
