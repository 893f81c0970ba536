"""Sampling through an inference server that takes and returns ids: vLLM, SGLang or llama.cpp."""
