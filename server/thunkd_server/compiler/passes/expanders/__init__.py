"""Target-independent expanders, which rewrite every operation outside core HLO in terms of core operations."""
