"""`runstore watch`: finding the trouble of runs from outside, and telling of each once."""
