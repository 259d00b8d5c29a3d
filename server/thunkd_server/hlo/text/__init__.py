"""HLO text: the parser, and the attribute syntax that the parser and the printer share."""
