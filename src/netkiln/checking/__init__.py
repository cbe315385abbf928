"""Compares a network with its reference layer by layer, and finds the first layer at fault."""
