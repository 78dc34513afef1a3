"""Rewrites for sizes that vary from run to run: buckets and KV caches."""
