"""DeviceReplayBuffer: replay in plain torch operations, none of which waits for the device."""
