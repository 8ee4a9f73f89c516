"""Keras networks: the architectures, the layers of heads, input crops and losses."""
