"""Tables of labels: their formats, what their columns mean, and the files that their rows name."""
