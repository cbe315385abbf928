"""Removes whole channels: which can go, what each costs, and which to take. `training/` ranks them."""
