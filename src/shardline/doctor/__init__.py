"""Checks a cloud or a cluster before money is spent there."""
