"""Adapters to other packages. None imports its package until it is asked for."""
