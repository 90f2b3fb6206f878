"""Fast inference, prediction and export."""
