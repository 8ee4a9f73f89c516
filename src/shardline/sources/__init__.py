"""From a user's files to the examples table. `reading` lists the readers."""
