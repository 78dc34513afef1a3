"""Matrix products, and convolutions as implicit GEMMs."""
