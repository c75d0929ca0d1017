"""What a reader remembers of a store's runs, so that it reads only what has changed."""
