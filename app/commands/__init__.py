"""One module for each command of `cortexserve`. Each imports what is heavy only when it runs."""
