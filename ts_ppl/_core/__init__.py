"""What every package needs: errors, seeds, labels, checks and limits."""
