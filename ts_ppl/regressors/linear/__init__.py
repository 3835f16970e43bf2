"""The linear second stage: corrections of the pilot regression, or its textbook form."""
