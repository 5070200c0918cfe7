"""The catalog, the scheduler, the step loop and sampling. Knows no HTTP."""
