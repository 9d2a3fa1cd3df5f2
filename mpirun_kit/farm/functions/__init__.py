"""What a function is and reaches: its pickle, its digest, and the script's modules and values."""
