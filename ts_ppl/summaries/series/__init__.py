"""First stages for rows that depend on one another in order."""
