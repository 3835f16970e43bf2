"""First stages for rows that differ in known ways: by covariates, a mean curve or a covariance."""
