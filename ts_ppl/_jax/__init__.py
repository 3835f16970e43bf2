"""Tools for jaxprs, and vectorised functions. Nothing here knows about models."""
