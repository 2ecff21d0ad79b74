//! Users, their groups and their own tokens.
