"""From an HLO module to an executable; compile.py runs the stages."""
