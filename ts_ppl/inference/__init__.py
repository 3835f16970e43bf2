"""Methods that use the likelihood: importance sampling, NUTS, the choice between them, and the MLE."""
