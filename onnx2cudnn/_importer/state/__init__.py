"""What a stateful run feeds from its outputs to its next inputs, such as a KV cache."""
