//! Who may speak as a server, who may initialise one, and where a token goes.
