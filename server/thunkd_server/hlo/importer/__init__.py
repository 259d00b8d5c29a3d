"""The HloModuleProto importer, and the code that it shares with the text parser."""
