"""Runs programs on an OpenCL device, with weights paged through an arena."""
