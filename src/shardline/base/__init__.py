"""What any program needs: errors, limits, progress, the machine, and safe pages and CSV."""
