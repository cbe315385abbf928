"""The result of `check`, in the terminal and as a page."""
