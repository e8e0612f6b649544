"""Tokens in, logits out: the executors, the scheduler, the prefix cache and the failover."""
