"""NexaMux serves many GGUF models from one fixed memory budget."""

__version__ = "0.3.0"
