"""Tables from the names of NumPy, Burn and other sources onto our operations."""
