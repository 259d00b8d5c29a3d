"""HLO: the IR, proto importer, text parser, printer, verifier and reference evaluator."""
