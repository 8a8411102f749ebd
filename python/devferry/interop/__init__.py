"""Adapters to other packages. Each imports its package, so none is loaded until it is asked for."""
