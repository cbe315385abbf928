"""The steps of `prune`: thins a Model until it meets a budget, and hands it to training."""
