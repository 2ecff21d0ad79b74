//! Signing in at an OpenID provider, and through a login node.
