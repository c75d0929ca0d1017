"""The dashboard of `runstore ui`: a read-only web app over one `Store`."""
