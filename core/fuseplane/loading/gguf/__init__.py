"""GGUF, llama.cpp's container. Its reader is imported only when a file needs it."""
