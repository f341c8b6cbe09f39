"""The fleet, replays, parked messages and the commands."""
