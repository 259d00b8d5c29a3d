"""Groups legalized HLO into the fusions that become kernels."""
