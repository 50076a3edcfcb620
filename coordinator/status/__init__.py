"""Works out how a run is doing, for people."""
