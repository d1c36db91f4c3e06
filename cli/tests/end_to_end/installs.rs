//! Install trees, packages and `deps`.
