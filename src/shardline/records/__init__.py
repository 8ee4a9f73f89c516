"""Every record that is stored or passed between steps, as frozen pydantic models.

A stored record is read by its own schema, never against today's settings. New fields have defaults.
"""
