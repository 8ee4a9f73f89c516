"""One function per pipeline step, called by the components and by the command line."""
