"""Loop rerolling: partitions an unrolled trace into segments that share compiled programs."""
