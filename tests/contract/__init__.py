"""What every adapter must do, checked on each kind of broker."""
