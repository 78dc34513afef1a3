"""From an imported model to partitions: analyses, passes and partitioning. It needs no device."""
