"""A session's record: the file that is appended to while it decodes, its writer and its reader."""
