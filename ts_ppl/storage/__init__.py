"""A versioned file of tagged trees, with no pickle."""
