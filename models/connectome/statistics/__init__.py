"""The tests of a target: prediction out of fold, effects on edges, and their permutations."""
