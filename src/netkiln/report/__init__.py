"""What every verb's views are made of: terminal text, JSON and HTML."""
