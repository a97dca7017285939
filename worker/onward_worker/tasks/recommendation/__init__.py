"""The best items of a catalogue, by beam search."""
