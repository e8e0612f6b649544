"""All that GPU backends share. A backend brings a `Driver` and its `Device`. This is provisional."""
