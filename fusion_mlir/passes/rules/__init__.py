"""Local rewrite rules, and the driver that applies them."""
