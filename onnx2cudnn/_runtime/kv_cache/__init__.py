"""KV caches on the device: their memory, and the undoing of a failed run's writes."""
