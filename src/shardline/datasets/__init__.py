"""From the examples table to shards: identity, splits, planning and the job."""
