"""The `thunkd` command."""
