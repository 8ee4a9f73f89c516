"""From a table of examples to shards: identity, splits, planning and the Beam job."""
