"""Job execution: rank processes, sweeps, resource slots and console output."""
