"""Learning what a module computes, by running its own code on small tensors while a watcher notes what it reads."""
