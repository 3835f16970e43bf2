"""The joint posterior of an estimator: fitting it, drawing from it, and rounds near one data set."""
