"""The steps of `build`, between a Model and a package that has been checked and timed."""
