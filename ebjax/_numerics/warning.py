"""The library's one warning class."""


class FitWarning(UserWarning):
    """A fit ended with a status other than OK, or units lie far outside their prior."""
