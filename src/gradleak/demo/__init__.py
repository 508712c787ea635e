"""`gradleak demo`: a leaky model and its corrected twin."""
