"""`gradleak run`: starts the target, and makes one report of what its processes find. It never imports torch."""
