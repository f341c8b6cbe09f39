"""`tidegate demo`: one story of overload, met by the real engine and by unprotected consumers."""
