"""Taking the state of live objects, and putting it back into them."""
