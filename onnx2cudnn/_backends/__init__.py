"""The ways to run a partition, and the choice between them."""
