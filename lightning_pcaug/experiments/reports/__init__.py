"""Tables and figures of results. Names from users are escaped, so they are never markup."""
