"""GGUF files: reading, writing, downloading and converting."""
