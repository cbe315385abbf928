"""The steps of `load`: reading any source, and settling its Card."""
