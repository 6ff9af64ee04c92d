"""What every layer uses: errors, types, seeds, the machine and the user's code."""
