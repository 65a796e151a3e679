"""Loading and output for `outgate diff`."""
