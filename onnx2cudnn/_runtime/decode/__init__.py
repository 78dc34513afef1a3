"""Stateful runs: prefill and decode steps that carry KV caches or recurrent state."""
