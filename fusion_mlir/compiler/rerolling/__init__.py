"""Loop rerolling: cuts a long unrolled trace into pieces that share compiled programs."""
