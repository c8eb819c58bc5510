"""What is kept to compare two implementations of a model: its outputs by example, and the values that lead to them."""
