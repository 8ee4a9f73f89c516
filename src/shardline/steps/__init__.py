"""One function per step, called by the components and by the command line."""
