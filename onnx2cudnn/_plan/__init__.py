"""From partitions to a program: autotuning, buckets, the schedule, the memory plan and linking."""
