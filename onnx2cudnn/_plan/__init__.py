"""From partitions to launches: selection, ordering, the memory plan and linking."""
