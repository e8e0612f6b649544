"""Tokens in, sampled text out: tokenizer, chat template, sampling and conversations."""
