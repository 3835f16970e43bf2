"""First stages for exchangeable rows."""
