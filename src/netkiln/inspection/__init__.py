"""What a network costs and how healthy its weights are, without running it."""
