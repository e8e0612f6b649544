"""OpenAI's HTTP API, as a thin layer on `Model` and `Embedder`.

running -> gate (access, limits, cancelling) -> routes -> parameters in, replies out
"""
